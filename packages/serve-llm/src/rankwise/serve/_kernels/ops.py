"""What a model may ask of a backend.

Activations have one row for each token of the batch, and are float32 where a forward function
starts and ends. A backend may run that function once and replay what it did, so it must not look at
values or row counts, and an op's result is valid only until the next call of that op with the same
width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.serve._kernels.quantized import Weight
from rankwise.serve._step import Chunk

# Each backend lays out a matrix in its own way, as a tensor, or a dataclass that has some.
Matrix = Any

Forward = Callable[[Tensor], Tensor]
# Takes the batch and the input rows. A forward that starts with `embed` gets None for the rows.
Program = Callable[[Sequence[Chunk], Tensor | None], Tensor]


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads. Its query head h reads its KV head (h + skipped) // group."""

    queries: int
    kv: int
    size: int
    group: int
    skipped: int


@dataclass(frozen=True)
class Norm:
    """RMS norm or, with a bias, layer norm."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class Attention:
    """How one layer attends."""

    heads: Heads
    positions: int
    window: int  # how many positions a token sees, its own among them
    rotations: Tensor | None = None  # [position, head size]: cosines, then sines
    head_norms: tuple[Norm, Norm] | None = None  # RMS, of each query and each key


@dataclass(frozen=True)
class KvCache:
    """One layer's. Each backend lays out the tensors in its own way."""

    attention: Attention
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Storage:
    weights: torch.dtype
    cache: torch.dtype
    blocks: int
    keeps_floats: bool = False  # as each is in the checkpoint, and not rounded to `weights`


class Ops(ABC):
    def __init__(self, storage: Storage, tensor_group: Communicator | None) -> None:
        self.storage = storage
        self.tensor_group = tensor_group

    def vector(self, values: Tensor) -> Tensor:
        """A norm's weights or a bias, as the ops take them."""
        rounded = values if self.storage.keeps_floats else values.to(self.storage.weights)
        return rounded.to(torch.float32, copy=True)

    def matrix(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self.stacked_matrix([weight], bias)

    @abstractmethod
    def stacked_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> Matrix:
        """Its outputs are those of each weight in turn."""

    @abstractmethod
    def gated_matrix(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None
    ) -> Matrix: ...

    def rewrite(self, held: Matrix, load: Callable[[], Matrix]) -> None:
        """Overwrites `held`, an earlier result of `load`, with what `load` returns now.

        The values change in place, because compiled programs hold their addresses.
        """
        for old, new in zip(_tensors_in(held), _tensors_in(load()), strict=True):
            old.copy_(new)

    @abstractmethod
    def cache(self, attention: Attention) -> KvCache: ...

    @abstractmethod
    def compile(self, forward: Forward, width: int, max_rows: int) -> Program:
        """The program's result is valid until it runs again."""

    @abstractmethod
    def embed(self, table: Matrix, first_token: int) -> Tensor:
        """The batch's rows of a table that is sharded over the tensor group."""

    @abstractmethod
    def add_positions(self, x: Tensor, table: Tensor) -> Tensor:
        """Adds each token's row of [position, width]. May change `x` in place."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        """A linear layer with no bias, whose result is float32 on every backend."""
        return self.linear(x, head)

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """silu(gate(x)) * up(x)."""

    @abstractmethod
    def gelu_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """GELU, in its tanh form, of a linear layer."""

    @abstractmethod
    def attention(self, qkv: Tensor, cache: KvCache) -> Tensor:
        """Rotates queries and keys, caches keys and values, attends causally. Clobbers `qkv`."""

    @abstractmethod
    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, block: int) -> Tensor:
        """Adds a product whose inputs are sharded over the tensor group, in whole `block`s.

        The bias is added once. May change `residual` in place. The result may be computed only when
        it reaches a norm, another `add_linear`, or the forward function's end.
        """

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self.tensor_group is not None:
            self.tensor_group.allreduce(x)
        return x


def _tensors_in(held: object) -> Iterator[Tensor]:
    if isinstance(held, Tensor):
        yield held
    elif is_dataclass(held):
        for field in fields(held):
            yield from _tensors_in(getattr(held, field.name))
