"""Compiled actor graphs: plan once, then run with microseconds of overhead."""

from rankwise.dag import _version_check  # noqa: F401

# isort: split
from rankwise.dag._driver.compiled_graph import CompiledGraph
from rankwise.dag._driver.compiler import compile, plan
from rankwise.dag._driver.results import ResultRef
from rankwise.dag._graph.binding import actor
from rankwise.dag._graph.collectives import allgather, allreduce, broadcast, reducescatter
from rankwise.dag._graph.groups import Group
from rankwise.dag._graph.nodes import InputNode, MultiOutputNode

__all__ = [
    "CompiledGraph",
    "Group",
    "InputNode",
    "MultiOutputNode",
    "ResultRef",
    "actor",
    "allgather",
    "allreduce",
    "broadcast",
    "compile",
    "plan",
    "reducescatter",
]
