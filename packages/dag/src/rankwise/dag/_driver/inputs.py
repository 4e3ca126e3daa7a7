"""Matching `execute`'s arguments to the parts of the input that the graph uses."""

from collections.abc import Iterable
from typing import Any

from rankwise.comm.runtime.channels import Frames, encode
from rankwise.dag._driver.interrupts import raise_if_caused_by_value
from rankwise.dag._graph.nodes import InputPart
from rankwise.dag._planning.model import Edge

# Each message with the index of its writer. The last frame is a blank for the execution's number.
Messages = list[tuple[Frames, int]]


class Inputs:
    def __init__(self, edges: Iterable[Edge]) -> None:
        self._ports: dict[int | str, list[int]] = {}
        self._signals: list[int] = []
        for port, edge in enumerate(edges):
            if isinstance(edge.node, InputPart):
                key = edge.node._key
                self._ports.setdefault(0 if key is None else key, []).append(port)
            else:
                self._signals.append(port)
        self._positions = 1 + max((key for key in self._ports if isinstance(key, int)), default=-1)
        self._names = {key for key in self._ports if isinstance(key, str)}

    def messages(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Messages:
        """All are encoded before any is sent, so a bad argument leaves the graph as it was."""
        if len(args) != self._positions or kwargs.keys() != self._names:
            raise ValueError(
                f"the graph takes {_signature(self._positions, self._names)}, "
                f"but execute() was given {_signature(len(args), kwargs)}"
            )
        messages: Messages = []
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
