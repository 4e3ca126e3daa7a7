"""Draws a plan as text or SVG."""

from collections.abc import Iterator

import graphviz

from rankwise.comm import RankwiseError
from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.collectives import CollectiveCall
from rankwise.dag._graph.nodes import GraphOp, InputPart, MethodCall, Node
from rankwise.dag._planning.plan import Plan, PlannedGroup

# An operation's part on one actor; (None, None) is the graph's output.
_Vertex = tuple[GraphOp | None, Actor | None]
_OUTPUT: _Vertex = (None, None)


class _GraphView:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._transports = {(edge.node, edge.target): edge.transport for edge in plan._edges}
        self.labels: dict[_Vertex, str] = {}
        for number, operation in enumerate(plan._operations):
            label = f"{operation.label}#{number}"
            if isinstance(operation, CollectiveCall):
                label += f" (group {plan._group_of[operation]})"
            self.labels.update({(operation, node._actor): label for node in operation.outputs})
        self.labels[_OUTPUT] = "output"

    def sources(self, vertex: _Vertex) -> Iterator[tuple[_Vertex, str]]:
        """The source and the transport of each of the vertex's inputs."""
        operation, actor = vertex
        nodes: list[Node] = self._plan._outputs if operation is None else []
        if isinstance(operation, MethodCall):
            nodes = operation.inputs
        elif isinstance(operation, CollectiveCall) and actor is not None:
            nodes = operation.inputs_by_actor[actor]
        for node in dict.fromkeys(nodes):
            how: str = self._transports.get((node, actor), "in-process")
            if how == "communicator":
                how += f", group {self._plan._group_of[node, actor]}"
            if isinstance(node, InputPart) and node._key is not None:
                how = f"[{node._key!r}] {how}"
            yield (node._producer, node._actor), how

    def by_process(self) -> dict[Actor | None, list[_Vertex]]:
        vertices: dict[Actor | None, list[_Vertex]] = {None: []}
        for vertex in self.labels:
            vertices.setdefault(vertex[1], []).append(vertex)
        return vertices

    def groups(self) -> list[str]:
        return [
            f"group {index} ({_backend_name(group)}): "
            + ", ".join(self._plan._processes[actor].name for actor in group.actors)
            for index, group in enumerate(self._plan.groups)
        ]


def _backend_name(group: PlannedGroup) -> str:
    backend = group.backend
    return backend if isinstance(backend, str) else getattr(backend, "__name__", "custom")


def as_text(plan: Plan) -> str:
    view, lines = _GraphView(plan), []
    for actor, vertices in view.by_process().items():
        lines.append(plan._processes[actor].name)
        for vertex in vertices:
            sources = ", ".join(f"{view.labels[s]} via {how}" for s, how in view.sources(vertex))
            lines.append(f"  {view.labels[vertex]}{' <- ' if sources else ''}{sources}")
    return "\n".join([*lines, *view.groups()]) + "\n"


def as_svg(plan: Plan) -> str:
    view = _GraphView(plan)
    names = {vertex: f"v{number}" for number, vertex in enumerate(view.labels)}
    caption = "\n".join(view.groups())
    picture = graphviz.Digraph(node_attr={"shape": "box", "style": "rounded"})
    for number, (actor, vertices) in enumerate(view.by_process().items()):
        # The driver gets no box, which would have to hold both the top and the bottom.
        with picture.subgraph(name=f"cluster{number}" if actor else "driver") as box:
            box.attr(label=graphviz.escape(plan._processes[actor].name))
            for vertex in vertices:
                box.node(names[vertex], graphviz.escape(view.labels[vertex]))
    for vertex in view.labels:
        for source, how in view.sources(vertex):
            picture.edge(names[source], names[vertex], graphviz.escape(f" {how}"))
    picture.attr(label=graphviz.escape(caption))
    try:
        return str(picture.pipe(format="svg", encoding="utf-8"))
    except graphviz.ExecutableNotFound as error:
        raise RankwiseError(
            "drawing SVG needs Graphviz's `dot`; install it, as with `apt-get install graphviz`"
        ) from error
