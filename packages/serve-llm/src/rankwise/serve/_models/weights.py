"""A model's weights by role, in one form whichever family's checkpoint holds them."""

import zlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from rankwise.serve._models.checkpoint import Checkpoint
from rankwise.serve._models.model import Model
from rankwise.serve._models.spec import ModelSpec

Shape = tuple[int, ...]


def _roles(spec: ModelSpec) -> Mapping[str, tuple[Shape, bool]]:
    """Each role's shape, outputs first, and whether it has a bias. A family uses some of them."""
    hidden, mlp = spec.hidden_size, spec.mlp_size
    queries, kv = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return {
        **dict.fromkeys(["embedding", "head"], ((spec.vocab_size, hidden), False)),
        "positions": ((spec.max_positions, hidden), False),
        **dict.fromkeys(["attention_norm", "mlp_norm", "final_norm"], ((hidden,), spec.layer_norm)),
        "query": ((queries, hidden), spec.qkv_bias),
        **dict.fromkeys(["key", "value"], ((kv, hidden), spec.qkv_bias)),
        "qkv": ((queries + 2 * kv, hidden), spec.qkv_bias),
        **dict.fromkeys(["query_norm", "key_norm"], ((spec.head_size,), False)),
        "attention_out": ((hidden, queries), spec.attention_out_bias),
        **dict.fromkeys(["gate", "up"], ((mlp, hidden), spec.mlp_bias)),
        "down": ((hidden, mlp), spec.mlp_bias),
    }


class Weights:
    """What it returns are views of mapped files: only the part that is used gets read."""

    def __init__(self, model: Model, is_dummy: bool = False) -> None:
        self._family, self._spec = model.family, model.spec
        self._roles = _roles(model.spec)
        self._shapes = dict(self._stored_shapes())
        self._checkpoint = None
        if not is_dummy:
            self._checkpoint = Checkpoint(model.source.folder(), model.family.optional_prefix)

    def _stored_shapes(self) -> Iterator[tuple[str, Shape]]:
        for role, module in self._family.modules.items():
            if role == "head" and self._spec.tied_embeddings:
                continue
            shape, has_bias = self._roles[role]
            stored = shape[::-1] if self._is_transposed(role) else shape
            for layer in range(self._spec.layers if "{}" in module else 1):
                yield f"{module.format(layer)}.weight", stored
                if has_bias:
                    yield f"{module.format(layer)}.bias", shape[:1]

    def _is_transposed(self, role: str) -> bool:
        is_matrix = len(self._roles[role][0]) == 2
        return self._family.is_transposed and is_matrix and "{}" in self._family.modules[role]

    def check(self) -> None:
        """Raises if a weight is missing, misshapen or left over."""
        layers = range(self._spec.layers)
        spare = {name.format(layer) for name in self._family.buffers for layer in layers}
        spare.add(f"{self._family.modules['head']}.weight")  # a tied head may be saved anyway
        if self._checkpoint is not None:
            self._checkpoint.check(self._shapes, spare)

    def weight(self, role: str, layer: int = 0) -> Tensor:
        """A matrix is [outputs, inputs]."""
        stored = self._read(f"{self._family.modules[role].format(layer)}.weight")
        return stored.T if self._is_transposed(role) else stored

    def bias(self, role: str, layer: int = 0) -> Tensor | None:
        name = f"{self._family.modules[role].format(layer)}.bias"
        return self._read(name) if name in self._shapes else None

    def qkv(self, layer: int, queries: slice, kv: slice) -> tuple[Tensor, Tensor | None]:
        """Those rows of the queries, then of the keys and of the values; and their bias."""
        picks: list[tuple[str, slice | list[int]]]
        if self._family.qkv_rows is None:
            picks = [("query", queries), ("key", kv), ("value", kv)]
        else:
            query_rows, key_rows, value_rows = self._family.qkv_rows(self._spec)
            picks = [("qkv", [*query_rows[queries], *key_rows[kv], *value_rows[kv]])]
        biases = [b[rows] for role, rows in picks if (b := self.bias(role, layer)) is not None]
        weight = torch.cat([self.weight(role, layer)[rows] for role, rows in picks])
        return weight, torch.cat(biases) if biases else None

    def _read(self, name: str) -> Tensor:
        if self._checkpoint is not None:
            return self._checkpoint.read(name)
        # Seeded by name, so that every layout makes up the same model.
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.empty(self._shapes[name]).uniform_(-0.03, 0.03, generator=generator)
