"""The adapters that `LLM`'s requests named lately. Each is known by its files, not by its id."""

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rankwise.serve._frontend.adapters import Adapter, AdapterReader, LoadedAdapters
from rankwise.serve._lora_request import LoRARequest
from rankwise.serve._models.loaders.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_Stamp = list[tuple[int, ...]]
_FIELD = "lora_request"


class RecentAdapters:
    def __init__(
        self,
        reader: AdapterReader,
        loaded: LoadedAdapters,
        capacity: int,
        pushed: Mapping[str, Adapter],
    ) -> None:
        """A path that is the name of one in `pushed` means that one, which is never dropped."""
        self._reader, self._loaded, self._capacity, self._pushed = reader, loaded, capacity, pushed
        self._kept: OrderedDict[str, tuple[Adapter, _Stamp]] = OrderedDict()
        self._lock = threading.Lock()

    def rounds(self, requests: Sequence[LoRARequest | None]) -> list[list[int]]:
        """The requests' indices, in groups whose adapters can be in memory together."""
        order: dict[str, int] = {}
        rounds: dict[int, list[int]] = {}
        for index, request in enumerate(requests):
            is_new = request is not None and request.lora_path not in order
            place = 0 if request is None else order.setdefault(request.lora_path, len(order))
            rounds.setdefault(place // self._capacity, []).append(index)
            if request and is_new and place >= self._capacity and not self._is_current(request):
                self._reader.read_for(request.lora_path, _FIELD)  # to fail before any work is done
        return list(rounds.values())

    def get(self, requests: Sequence[LoRARequest | None]) -> list[Adapter | None]:
        """For one round."""
        by_path = {each.lora_path: each for each in requests if each}
        by_path |= {each.lora_path: each for each in requests if each and each.load_inplace}
        found = {path: self._get(request) for path, request in by_path.items()}
        return [found[each.lora_path] if each else None for each in requests]

    def _is_current(self, request: LoRARequest) -> bool:
        """Files that are gone, or on the hub, count as unchanged."""
        if request.lora_path in self._pushed:
            return True
        kept = self._kept.get(_key(request))
        return kept is not None and not request.load_inplace and _stamp(request) in ([], kept[1])

    def _get(self, request: LoRARequest) -> Adapter:
        if (pushed := self._pushed.get(request.lora_path)) is not None:
            return pushed
        key = _key(request)
        with self._lock:
            if not self._is_current(request):
                stamp = _stamp(request)  # first, so that a write during the read shows next time
                adapter = self._reader.read_for(request.lora_path, _FIELD)
                if key in self._kept:
                    self._loaded.unload(self._kept[key][0])
                self._kept[key] = adapter, stamp
                self._loaded.load(adapter)
            self._kept.move_to_end(key)
            while len(self._kept) > self._capacity:
                self._loaded.unload(self._kept.popitem(last=False)[1][0])
            return self._kept[key][0]


def _key(request: LoRARequest) -> str:
    return os.path.abspath(os.path.expanduser(request.lora_path))


def _stamp(request: LoRARequest) -> _Stamp:
    def each() -> Iterator[tuple[int, ...]]:
        for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
            with contextlib.suppress(OSError, ValueError):
                status = Path(_key(request), name).stat()
                yield status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return list(each())
