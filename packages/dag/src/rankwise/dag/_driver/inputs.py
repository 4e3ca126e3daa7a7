"""Matching `execute`'s arguments to the parts of the input that the graph uses."""

from collections.abc import Iterable
from typing import Any

from rankwise.comm.runtime.channels import Frames, encode
from rankwise.dag._driver.interrupts import raise_if_caused_by_value
from rankwise.dag._graph.nodes import InputPart
from rankwise.dag._planning.plan import Edge

# Each message, with its writer's index. Its last frame is reserved for the execution's number.
InputMessages = list[tuple[Frames, int]]


class InputEncoder:
    def __init__(self, edges: Iterable[Edge]) -> None:
        self._ports: dict[int | str, list[int]] = {}
        self._signals: list[int] = []  # ports that carry no argument, and only start an execution
        for port, edge in enumerate(edges):
            if isinstance(edge.node, InputPart):
                key = edge.node._key
                self._ports.setdefault(0 if key is None else key, []).append(port)
            else:
                self._signals.append(port)
        self._positions = 1 + max((key for key in self._ports if isinstance(key, int)), default=-1)
        self._names = {key for key in self._ports if isinstance(key, str)}

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> InputMessages:
        """Encodes every argument before any is sent, so that a bad one leaves the graph intact."""
        if len(args) != self._positions or kwargs.keys() != self._names:
            raise ValueError(
                f"the graph takes {_signature(self._positions, self._names)}, "
                f"but execute() was given {_signature(len(args), kwargs)}"
            )
        messages: InputMessages = []
        for port in self._signals:
            messages.append(([*encode(None), b""], port))
        for key, ports in self._ports.items():
            value = kwargs[key] if isinstance(key, str) else args[key]
            try:
                frames = encode(value)
            except BaseException as error:
                raise_if_caused_by_value(error, f"pickling the argument {key!r}", encode, value)
                raise
            frames.append(b"")
            for port in ports:
                messages.append((frames, port))
        return messages


def _signature(positions: int, names: Iterable[str]) -> str:
    keywords = f" and the keywords {', '.join(sorted(names))}" if names else ""
    return f"{positions} positional argument{'' if positions == 1 else 's'}{keywords}"
