"""What a model may ask of a backend.

Activations have one row for each token of the batch, and are float32 where a forward function
starts and ends. A backend may run that function once and replay what it did, so it must not look at
values or row counts, and an op's result is valid only until the next call of that op with the same
width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.serve._adapter import LowRank
from rankwise.serve._kernels.quantized import Weight
from rankwise.serve._step import Chunk

# Each backend lays out a matrix in its own way, as a tensor, or a dataclass that has some.
Matrix = Any
ExpertMatrices = Any
AdapterSlots = Any

Activation = Literal["silu", "gelu"]  # GELU in its tanh form
# From a router's outputs to the weights of the experts that it chooses.
Gating = Literal["softmax", "softmax_of_chosen", "sigmoid"]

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
    first: int = 0  # this rank's first query head, among all ranks'
    total: int = 0  # query heads of all ranks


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
    # [position, rotated size]: cosines, then sines. The rest of a head is left as it is.
    rotations: Tensor | None = None
    head_norms: tuple[Norm, Norm] | None = None  # RMS, of each query and each key
    long_rotations: Tensor | None = None  # of the same shape, for a chunk that `is_long`
    multiplier: float | None = None
    cap: float | None = None  # scores become cap * tanh(score / cap)

    @property
    def scale(self) -> float:
        """What multiplies a query's product with a key."""
        return self.heads.size**-0.5 if self.multiplier is None else self.multiplier


@dataclass(frozen=True)
class KvCache:
    """One layer's. Each backend lays out the tensors in its own way."""

    attention: Attention
    keys: Tensor
    values: Tensor
    has_window_blocks: bool = False  # whether a chunk's `window_blocks` address it


@dataclass(frozen=True)
class DenseMatrix:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Branch:
    """What is done to a sum over the ranks, in this order, before it joins the residual stream."""

    norm: Norm | None = None  # RMS
    multiplier: float = 1.0


PLAIN = Branch()


@dataclass(frozen=True)
class Mixture:
    """A router, and this rank's part of its experts: some of them, or some blocks of each."""

    router: Matrix  # whole, and of floats
    experts: ExpertMatrices
    held: range  # the ids of `experts`; may be empty
    per_token: int  # those with the highest outputs are chosen; of equal ones, the lowest id
    gating: Gating


@dataclass(frozen=True)
class Storage:
    weights: torch.dtype
    cache: torch.dtype
    blocks: int
    keeps_floats: bool = False  # as each is in the checkpoint, and not rounded to `weights`
    window_blocks: int = 0  # for the layers that slide; 0 if they use `blocks` too
    adapter_slots: int = 0
    adapter_rank: int = 0  # the most

    def has_window_blocks(self, attention: Attention) -> bool:
        return self.window_blocks > 0 and attention.window < attention.positions

    def blocks_of(self, attention: Attention) -> int:
        return self.window_blocks if self.has_window_blocks(attention) else self.blocks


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

    def paired_matrix(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None
    ) -> Matrix:
        return self.stacked_matrix([gate, up], torch.cat(biases) if biases else None)

    def gated_matrix(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None
    ) -> Matrix:
        return self.paired_matrix(gate, up, biases)

    @abstractmethod
    def expert_matrices(
        self, count: int, read: Callable[[int], tuple[Weight, Weight, Weight]]
    ) -> ExpertMatrices:
        """`read` gives an expert's gate, up and down. `count` may be 0, but their sizes are not."""

    @abstractmethod
    def adapter_slots(self, inputs: int, outputs: Sequence[int]) -> AdapterSlots:
        """Empty slots for the adapters of a stack of linear layers, with those `outputs` each."""

    @abstractmethod
    def write_adapter(
        self, slots: AdapterSlots, slot: int, parts: Sequence[LowRank | None]
    ) -> None:
        """One part for each layer of the stack. They are rounded to the weights' dtype."""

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

    def scale(self, x: Tensor, multiplier: float, cap: float | None = None) -> Tensor:
        """Multiplies, and then applies a soft cap. May change `x` in place."""
        return x * multiplier if cap is None else torch.tanh(x * (multiplier / cap)) * cap

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def as_input(self, x: Tensor) -> Tensor:
        """The residual stream, for a layer that reads it with no norm before."""
        return x

    def norm_across_heads(self, qkv: Tensor, heads: Heads, norms: tuple[Norm, Norm]) -> Tensor:
        """RMS norms of all ranks' queries, and of their keys. May change `qkv` in place.

        `norms` have only this rank's part of the weights.
        """
        kv_size = heads.kv * heads.size
        queries, keys, values = qkv.float().split([heads.queries * heads.size, kv_size, kv_size], 1)
        # Of the ranks that hold one KV head, the first counts it.
        counted = queries, keys[:, heads.size * bool(heads.skipped) :]
        squares = self._sum_over_ranks(torch.stack([x.square().sum(1) for x in counted], 1))
        widths = heads.total * heads.size, heads.total // heads.group * heads.size
        normed = [
            x * torch.rsqrt(total / width + norm.epsilon) * norm.weight
            for x, total, width, norm in zip(
                (queries, keys), squares.split(1, 1), widths, norms, strict=True
            )
        ]
        return torch.cat([*normed, values], 1).to(qkv.dtype)

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        """A linear layer with no bias, whose result is float32 on every backend."""
        return self.linear(x, head)

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        """If gated, the activation of a row's first half times its second half."""

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation = "silu") -> Tensor:
        """activation(gate(x)) * up(x), for a `gated_matrix`."""
        return self.activate(self.linear(x, matrix), activation, is_gated=True)

    def activated_linear(
        self, x: Tensor, matrix: Matrix, activation: Activation = "gelu"
    ) -> Tensor:
        return self.activate(self.linear(x, matrix), activation, is_gated=False)

    @abstractmethod
    def add_adapters(self, outputs: Tensor, x: Tensor, slots: AdapterSlots) -> Tensor:
        """Adds to each row what its chunk's adapter makes of `x`. May change `outputs` in place."""

    @abstractmethod
    def attention(self, qkv: Tensor, cache: KvCache) -> Tensor:
        """Rotates queries and keys, caches keys and values, attends causally. Clobbers `qkv`."""

    @abstractmethod
    def add_linear(
        self,
        residual: Tensor,
        x: Tensor,
        matrix: Matrix,
        block: int,
        branch: Branch = PLAIN,
        adapters: AdapterSlots | None = None,
    ) -> Tensor:
        """Adds a product whose inputs are sharded over the tensor group, in whole `block`s.

        The bias is added once. May change `residual` in place. The result may be computed only when
        it reaches `norm`, `as_input`, another addition, or the forward function's end.
        """

    @abstractmethod
    def add_experts(
        self,
        residual: Tensor,
        x: Tensor,
        mixtures: Sequence[Mixture],
        activation: Activation,
        block: int,
        branch: Branch = PLAIN,
    ) -> Tensor:
        """As `add_linear`, for the weighted outputs of the experts that each row is routed to."""

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self.tensor_group is not None:
            self.tensor_group.allreduce(x)
        return x


def _tensors_in(held: object) -> Iterator[Tensor]:
    if isinstance(held, Tensor):
        yield held
    elif isinstance(held, list | tuple):
        for item in held:
            yield from _tensors_in(item)
    elif is_dataclass(held):
        for field in fields(held):
            yield from _tensors_in(getattr(held, field.name))
