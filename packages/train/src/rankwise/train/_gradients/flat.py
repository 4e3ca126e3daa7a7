"""A model's dense gradients, side by side in one vector for each device and dtype."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rankwise.train._gradients.alignment import ALIGNMENT_BYTES

VectorKind = tuple[torch.device, torch.dtype]


class GradientSpec(NamedTuple):
    kind: VectorKind
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, parameter: Tensor) -> "GradientSpec":
        """As autograd would make it."""
        like = (
            parameter if parameter.is_contiguous() else torch.empty_like(parameter, device="meta")
        )
        dtype = parameter.grad_dtype or parameter.dtype
        return cls((parameter.device, dtype), parameter.shape, like.stride())


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class FlatLayout:
    """Where each gradient lies. A parameter whose spec is None has no room."""

    def __init__(self, specs: Sequence[GradientSpec | None], ranks: int) -> None:
        self.specs, self.ranks = specs, ranks
        self.offsets: dict[int, int] = {}
        ends: dict[VectorKind, int] = {}
        for index, spec in enumerate(specs):
            if spec is not None:
                start = self.offsets[index] = ends.get(spec.kind, 0)
                step = ALIGNMENT_BYTES // spec.kind[1].itemsize
                ends[spec.kind] = start + round_up(spec.shape.numel(), step)
        # Each rank sums an equal slice.
        self.sizes = {kind: round_up(end, ALIGNMENT_BYTES * ranks) for kind, end in ends.items()}


class FlatGradients:
    """Memory for one sum. What lies between the gradients is added too, and never read."""

    def __init__(self, layout: FlatLayout) -> None:
        whole = {
            kind: torch.empty(size, device=kind[0], dtype=kind[1])
            for kind, size in layout.sizes.items()
        }
        self._whole = whole
        self.vectors = [_real(vector).flatten() for vector in whole.values()]
        self.views = {
            index: whole[spec.kind].as_strided(spec.shape, spec.stride, layout.offsets[index])
            for index, spec in enumerate(layout.specs)
            if spec is not None
        }
        self._storages = [vector.untyped_storage() for vector in self.vectors]
        self._own_references = self._references()

    def _references(self) -> list[int]:
        return [torch._C._storage_Use_Count(storage._cdata) for storage in self._storages]

    def is_in_use(self) -> bool:
        """Whether any tensor but this object's own shares its memory."""
        return self._references() != self._own_references

    def assign(self, gradients: dict[int, Tensor]) -> None:
        if gradients:
            torch._foreach_copy_([self.views[i] for i in gradients], list(gradients.values()))
        for index in self.views.keys() - gradients.keys():
            _real(self.views[index]).fill_(
                -0.0
            )  # adding it changes nothing, not even a zero's sign

    def add(self, gradients: dict[int, Tensor]) -> None:
        if gradients:
            targets = [_real(self.views[index]) for index in gradients]
            torch._foreach_add_(targets, [_real(each) for each in gradients.values()])

    def merge(self, other: "FlatGradients") -> None:
        for own, others in zip(self.vectors, other.vectors, strict=True):
            own.add_(others)


class FlatPool:
    """Memory that is kept between steps: the kernel takes longer to map it than we to fill it."""

    def __init__(self, layout: FlatLayout) -> None:
        self.layout = layout
        self.free: list[FlatGradients] = []
        self.lent: FlatGradients | None = None  # the last step's, which became `.grad`
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self) -> FlatGradients:
        lent, self.lent = self.lent, None
        if lent and not lent.is_in_use():
            return lent
        return self.free.pop() if self.free else FlatGradients(self.layout)

    def scratch(self, size: int, device: torch.device) -> Tensor:
        if len(self._scratch) < size or self._scratch.device != device:
            self._scratch = torch.empty(size, dtype=torch.uint8, device=device)
        return self._scratch[:size]


def _real(tensor: Tensor) -> Tensor:
    """torch's complex `add` multiplies by one first, which can change a zero's sign."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
