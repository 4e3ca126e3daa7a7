"""Matching `execute`'s arguments to the parts of the input that the graph uses."""

from collections.abc import Iterable
from typing import Any

from rankwise.comm._channels import Writer
from rankwise.comm._channels.codec import Frames, encode
from rankwise.dag._graph.nodes import InputPart
from rankwise.dag._planning.model import Edge

_SIGNAL = encode(None)


class Inputs:
    def __init__(self, edges: Iterable[tuple[Edge, Writer]]) -> None:
        self._writers: dict[int | str, list[Writer]] = {}
        self._signals: list[tuple[Frames, list[Writer]]] = []
        for edge, writer in edges:
            if isinstance(edge.node, InputPart):
                key = edge.node._key
                self._writers.setdefault(0 if key is None else key, []).append(writer)
            else:
                self._signals.append((_SIGNAL, [writer]))
        self._positions = 1 + max(
            (key for key in self._writers if isinstance(key, int)), default=-1
        )
        self._names = {key for key in self._writers if isinstance(key, str)}

    def messages(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[Frames, list[Writer]]]:
        """All are encoded before any is sent, so a bad argument leaves the graph as it was."""
        if len(args) != self._positions or kwargs.keys() != self._names:
            raise ValueError(
                f"the graph takes {_signature(self._positions, self._names)}, "
                f"but execute() was given {_signature(len(args), kwargs)}"
            )
        messages = self._signals.copy()
        for key, writers in self._writers.items():
            messages.append((encode(kwargs[key] if isinstance(key, str) else args[key]), writers))
        return messages


def _signature(positions: int, names: Iterable[str]) -> str:
    keywords = f" and the keywords {', '.join(sorted(names))}" if names else ""
    return f"{positions} positional argument{'' if positions == 1 else 's'}{keywords}"
