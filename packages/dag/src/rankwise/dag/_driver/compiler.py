"""From a user's graph to a plan, and from there to running loops."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

from rankwise.comm.runtime.failures import DEFAULT_TIMEOUT_SECONDS, check_timeout
from rankwise.comm.runtime.platform import Place, explaining_shortages
from rankwise.comm.runtime.threads import start_call
from rankwise.dag._actor import loop
from rankwise.dag._driver.compiled import CompiledGraph
from rankwise.dag._driver.crew import gather_from
from rankwise.dag._driver.monitor import Monitor
from rankwise.dag._graph import from_ray, left_out
from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.groups import Group
from rankwise.dag._graph.nodes import MultiOutputNode, Node
from rankwise.dag._planning.model import Plan, Site
from rankwise.dag._planning.planner import make_plan
from rankwise.dag._planning.survey import actors_of, operations_of


def plan(
    graph: Any,
    default_communicator: Group | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> Plan:
    """The plan that `compile` would run. It asks the actors where they are, and starts nothing."""
    return _plan_and_warn(graph, default_communicator, timeout)


def _plan_and_warn(graph: Any, default_communicator: Group | None, timeout: float) -> Plan:
    check_timeout(timeout)
    if not isinstance(default_communicator, Group | None):
        raise TypeError(f"default_communicator must be a dag.Group, not {default_communicator!r}")
    # On another thread, where no interrupt can leave a call to an actor half made.
    planning = start_call("rankwise-dag-plan", _plan, graph, default_communicator, timeout)
    planned, cautions = planning.result()
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    return planned


@explaining_shortages()
def _plan(graph: Any, default_communicator: Group | None, timeout: float) -> tuple[Plan, list[str]]:
    """Also returns the warnings."""
    cautions: list[str] = []
    if from_ray.is_ray_graph(graph):
        graph, cautions = from_ray.translate(graph)
    if not isinstance(graph, Node | MultiOutputNode):
        raise TypeError(f"a graph is its last node, or a MultiOutputNode of several; got {graph!r}")
    operations = operations_of(graph)
    actors = actors_of(operations)
    leaves = left_out.unused_calls(graph, operations)
    answers = [actor._call(loop.locate, leaves.get(actor, [])) for actor in actors]
    sites: dict[Actor | None, Site] = {None: Site("the driver", Place.here())}
    for index, (actor, (site, generators)) in enumerate(
        zip(actors, gather_from(actors, answers, timeout), strict=True)
    ):
        sites[actor] = dataclasses.replace(site, name=f"{actor._title(index)}, {site.name}")
        cautions += [left_out.generator_warning(name, sites[actor].name) for name in generators]
    planned = make_plan(graph, operations, sites, default_communicator)
    return planned, cautions + left_out.unconnected_warnings(operations)


def compile(
    graph: Any,
    default_communicator: Group | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    max_unread_bytes: int = 1 << 30,
    trace: str | Path | None = None,
) -> CompiledGraph:
    """Starts a loop for `graph` in each of its actors. The graph may be built with `ray.dag`.

    `default_communicator` serves the collectives and tensor edges that name no group. `timeout`
    bounds each wait while compiling, not the executions. With `trace`, teardown writes that file
    for Perfetto or chrome://tracing.
    """
    trace_file = None if trace is None else Path(trace).absolute()
    if trace_file is not None and not trace_file.parent.is_dir():
        raise ValueError(f"the trace can't be written: there is no folder {trace_file.parent}")
    planned = _plan_and_warn(graph, default_communicator, timeout)
    monitor = Monitor()
    try:
        monitor.start(planned, timeout, trace is not None)
        return CompiledGraph(planned, monitor, max_unread_bytes, trace_file)
    except BaseException:
        monitor.stop()
        raise
