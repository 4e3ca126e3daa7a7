"""Matching `execute`'s arguments to the parts of the input that the graph uses."""

from collections.abc import Iterable, Sequence
from typing import Any

from rankwise.comm.runtime.channels import Frames, encode
from rankwise.dag._driver.interrupts import raise_if_caused_by_value
from rankwise.dag._graph.nodes import InputPart
from rankwise.dag._planning.plan import Edge


class InputEncoder:
    def __init__(self, edges: Sequence[Edge]) -> None:
        ports: dict[int | str, list[int]] = {}
        for port, edge in enumerate(edges):
            if isinstance(edge.node, InputPart):
                key = edge.node._key
                ports.setdefault(0 if key is None else key, []).append(port)
        self._ports = list(ports.items())
        # For the ports that carry no argument, and only start an execution.
        self._signals = [encode(None) for _ in edges]
        self._positions = 1 + max((key for key in ports if isinstance(key, int)), default=-1)
        self._names = {key for key in ports if isinstance(key, str)}
        self.takes_one_value = len(edges) == 1 and list(ports) == [0]

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Frames]:
        """A message for each port. None is sent yet, so a bad argument leaves the graph intact."""
        if len(args) != self._positions or kwargs.keys() != self._names:
            raise ValueError(
                f"the graph takes {_signature(self._positions, self._names)}, "
                f"but execute() was given {_signature(len(args), kwargs)}"
            )
        messages = self._signals.copy()
        for key, ports in self._ports:
            value = kwargs[key] if isinstance(key, str) else args[key]
            try:
                frames = encode(value)
            except BaseException as error:
                raise_if_caused_by_value(error, f"pickling the argument {key!r}", encode, value)
                raise
            for port in ports:
                messages[port] = frames
        return messages


def _signature(positions: int, names: Iterable[str]) -> str:
    keywords = f" and the keywords {', '.join(sorted(names))}" if names else ""
    return f"{positions} positional argument{'' if positions == 1 else 's'}{keywords}"
