"""Reading LoRA adapters for a model, and telling the engine which ones it needs."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankwise.comm import SetupError
from rankwise.serve._adapter import AdapterWeights
from rankwise.serve._config import MAX_LORA_RANK, EngineOptions
from rankwise.serve._engine.protocol import EngineCommand, LoadAdapter, UnloadAdapter
from rankwise.serve._errors import RequestError
from rankwise.serve._models.loaders import pooling
from rankwise.serve._models.loaders.adapter import highest_rank, read_adapter
from rankwise.serve._models.loaders.model_info import ModelInfo
from rankwise.serve._models.loaders.pooling import PoolingSpec
from rankwise.serve._models.loaders.source import find_adapter


@dataclass(frozen=True, eq=False)
class Adapter:
    path: str  # as the user gave it
    weights: AdapterWeights
    push: int = 0  # its number, if it was pushed
    created: int = field(default_factory=lambda: int(time.time()))


def with_room_for(
    options: EngineOptions, own: Adapter | None, named: Collection[Adapter]
) -> EngineOptions:
    """The engine's options, given the model's own adapter and the others known at the start."""
    rank = max((highest_rank(each.weights) for each in (own, *named) if each), default=0)
    if options.enable_lora:
        return replace(options, max_lora_rank=max(rank, options.lora_rank))
    return replace(options, enable_lora=True, max_loras=1, max_lora_rank=rank) if own else options


@dataclass(frozen=True)
class AdapterReader:
    model: ModelInfo
    options: EngineOptions
    most_rank: int
    pooling: PoolingSpec | str  # or why the model gives no embeddings

    def read_for(self, path: str, field: str) -> Adapter:
        """For an adapter that comes later. Errors blame `field`."""
        if not self.options.enable_lora:
            raise RequestError(
                f"{field} asks for a LoRA adapter; start with enable_lora (--enable-lora)", field
            )
        try:
            return self.read(path)
        except SetupError as error:
            raise RequestError(str(error), field) from error

    def read(self, path: str) -> Adapter:
        folder = find_adapter(path, self.options.download_dir, self.options.hf_token)
        weights = read_adapter(folder, self.model)
        self.check_rank(path, weights)
        if not isinstance(self.pooling, str) and (folder / pooling.MODULES).exists():
            self._check_pooling(path, folder, self.pooling)
        return Adapter(path, weights)

    def check_rank(self, name: str, weights: AdapterWeights) -> None:
        if (rank := highest_rank(weights)) > self.most_rank:
            remedy = f"start with max_lora_rank (--max-lora-rank) {rank}"
            raise SetupError(
                f"the adapter {name} has rank {rank}, and the limit is {self.most_rank}; "
                + (remedy if rank <= MAX_LORA_RANK else "merge it into the model")
            )

    def _check_pooling(self, path: str, folder: Path, served: PoolingSpec) -> None:
        """Every adapter is pooled as the model is."""
        overrides = pooling.pooler_overrides(self.options.pooler_config or {})
        written = replace(pooling.read_pooling(folder, overrides.get("mode")), **overrides)
        for name in ("mode", "normalises", "truncate_dim", "prompt", "message_format"):
            if (its := getattr(written, name)) != (ours := getattr(served, name)):
                raise SetupError(
                    f"the adapter {path} embeds with the {name} {its!r:.80}, and the model has "
                    f"{ours!r:.80}; serve the adapter as the model"
                )


class LoadedAdapters:
    """The adapters that the engine holds. Each load has a new id, and so its own prefix cache."""

    def __init__(self, send: Callable[[EngineCommand], None]) -> None:
        self._send, self._new_ids = send, itertools.count()
        self._ids: dict[Adapter, int] = {}
        self._lock = threading.RLock()

    def load(self, adapter: Adapter) -> None:
        with self._lock:
            if adapter not in self._ids:
                self._send(LoadAdapter(id := next(self._new_ids), adapter.weights))
                self._ids[adapter] = id

    def unload(self, adapter: Adapter) -> None:
        """The engine keeps it for the requests that it has."""
        with self._lock:
            if (id := self._ids.pop(adapter, None)) is not None:
                self._send(UnloadAdapter(id))

    @contextlib.contextmanager
    def ids(self, adapters: Iterable[Adapter]) -> Iterator[dict[Adapter, int]]:
        """For requests sent in the block. An adapter unloaded since they chose it comes back."""
        with self._lock:
            gone = set(adapters) - self._ids.keys()
            try:
                for adapter in gone:
                    self.load(adapter)
                yield self._ids
            finally:
                for adapter in gone:
                    self.unload(adapter)
