"""Handing a rank's part of each weight to the backend, at the start and again after a push."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple, TypeVar

from torch import Tensor

from rankwise.serve._kernels.ops import ExpertMatrices, Matrix, Norm, Ops
from rankwise.serve._kernels.quantized import Weight
from rankwise.serve._models.loaders.naming import WeightId
from rankwise.serve._models.loaders.weights import ALL, Weights, WeightSlice

T = TypeVar("T")


class Reload(NamedTuple):
    """Reads a weight again, into the same memory. A fused one needs all of its slices."""

    run: Callable[[], None]
    slices: Collection[WeightSlice]


def as_slice(units: range, size: int = 1) -> slice:
    return slice(units.start * size, units.stop * size)


class LayerLoader:
    """Adds an item to `reloads` for each weight."""

    def __init__(self, ops: Ops, weights: Weights, reloads: list[Reload], layer: int = 0) -> None:
        self._ops, self._spec, self._weights = ops, weights.model.spec, weights
        self._reloads, self.layer = reloads, layer

    def _keep(self, load: Callable[[], T]) -> T:
        with self._weights.recording() as slices:
            held = load()
        self._reloads.append(Reload(partial(self._ops.rewrite, held, load), slices))
        return held

    def _read(
        self, role: str, outputs: slice = ALL, inputs: slice = ALL
    ) -> tuple[Weight, Tensor | None]:
        weight = WeightId(role, self.layer)
        return self._weights.matrix(weight, outputs, inputs), self._weights.bias(weight, outputs)

    def norm(self, role: str, part: slice = ALL) -> Norm:
        def load() -> Norm:
            own = WeightId(role, self.layer)
            weight = self._ops.vector(self._weights.floats(own, part)) + self._spec.norm_offset
            bias = self._weights.bias(own, part)
            bias = None if bias is None else self._ops.vector(bias)
            return Norm(weight, bias, self._spec.norm_epsilon)

        return self._keep(load)

    def positions(self, count: int) -> Tensor:
        read = partial(self._weights.floats, WeightId("positions"), slice(count))
        return self._keep(lambda: self._ops.vector(read()))

    def matrix(self, role: str, outputs: slice = ALL, inputs: slice = ALL) -> Matrix:
        return self._keep(lambda: self._ops.matrix(*self._read(role, outputs, inputs)))

    def router(self, role: str) -> Matrix:
        """Never quantised at load: it is small, and a slight change picks another expert."""
        read = partial(self._weights.floats, WeightId(role, self.layer))
        return self._keep(lambda: self._ops.matrix(read()))

    def qkv(self, queries: slice, kv: slice) -> Matrix:
        read = partial(self._weights.qkv, self.layer, queries, kv)
        return self._keep(lambda: self._ops.stacked_matrix(*read()))

    def gate_and_up(self, outputs: slice, is_fused: bool) -> Matrix:
        """For `gated_linear` if fused, and otherwise for `linear`."""

        def load() -> Matrix:
            gate, gate_bias = self._read("gate", outputs)
            up, up_bias = self._read("up", outputs)
            biases = None if gate_bias is None or up_bias is None else (gate_bias, up_bias)
            make = self._ops.gated_matrix if is_fused else self._ops.paired_matrix
            return make(gate, up, biases)

        return self._keep(load)

    def experts(self, prefix: str, held: range, inner: slice) -> ExpertMatrices:
        def read(index: int) -> tuple[Weight, Weight, Weight]:
            gate, up, down = (
                WeightId(prefix + role, self.layer, held[index]) for role in ("gate", "up", "down")
            )
            matrix = self._weights.matrix
            return matrix(gate, inner), matrix(up, inner), matrix(down, ALL, inner)

        return self._keep(lambda: self._ops.expert_matrices(len(held), read))
