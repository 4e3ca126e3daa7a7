"""From a user's graph to a plan, and from there to running loops."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

from rankwise.comm.runtime.failures import DEFAULT_TIMEOUT_SECONDS, check_timeout
from rankwise.comm.runtime.platform import Place, explaining_shortages
from rankwise.comm.runtime.threads import start_call
from rankwise.dag._actor import loop
from rankwise.dag._driver.compiled_graph import CompiledGraph
from rankwise.dag._driver.executor import gather_from
from rankwise.dag._driver.monitor import Monitor
from rankwise.dag._graph import from_ray, unused_calls
from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.groups import Group
from rankwise.dag._graph.nodes import MultiOutputNode, Node
from rankwise.dag._graph.traversal import actors_of, operations_of, outputs_of
from rankwise.dag._planning.plan import Plan, ProcessInfo
from rankwise.dag._planning.planner import make_plan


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
    # On another thread, so that Ctrl-C can't land in the middle of a call to an actor.
    planning = start_call("rankwise-dag-plan", _plan, graph, default_communicator, timeout)
    planned, messages = planning.result()
    for message in messages:
        warnings.warn(message, stacklevel=3)
    return planned


@explaining_shortages()
def _plan(graph: Any, default_communicator: Group | None, timeout: float) -> tuple[Plan, list[str]]:
    """Returns the plan, and the warnings to issue on the caller's thread."""
    messages: list[str] = []
    if from_ray.is_ray_graph(graph):
        graph, messages = from_ray.RayTranslator().translate(graph)
    if not isinstance(graph, Node | MultiOutputNode):
        raise TypeError(f"a graph is its last node, or a MultiOutputNode of several; got {graph!r}")
    operations = operations_of(graph)
    actors = actors_of(operations)
    leaves = unused_calls.unused_methods(set(outputs_of(graph)), operations)
    replies = [actor._call(loop.describe_process, leaves.get(actor, [])) for actor in actors]
    processes: dict[Actor | None, ProcessInfo] = {None: ProcessInfo("the driver", Place.here())}
    for index, (process, generators) in enumerate(gather_from(actors, replies, timeout)):
        name = f"{actors[index]._title(index)}, {process.name}"
        processes[actors[index]] = dataclasses.replace(process, name=name)
        messages += [unused_calls.generator_warning(method, name) for method in generators]
    planned = make_plan(graph, operations, processes, default_communicator)
    return planned, messages + unused_calls.unconnected_warnings(operations)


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
    bounds each wait while compiling, and how long a Ray actor may stay frozen, but not the
    executions. With `trace`, teardown writes that file for Perfetto or chrome://tracing.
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
