"""A rank's own part of a step: running its microbatches, and adding its subtrees."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rankwise.train._gradients import tree
from rankwise.train._gradients.alignment import aligned
from rankwise.train._gradients.buffers import BufferSnapshot, BufferUpdate
from rankwise.train._gradients.flat import FlatGradients, FlatPool
from rankwise.train._gradients.parts import ModelParts


@dataclass
class IrregularSums:
    """What has no fixed size, and so is sent whole to every rank. By parameter, and by buffer."""

    gradients: dict[int, Tensor] = field(default_factory=dict)
    buffers: dict[int, BufferUpdate] = field(default_factory=dict)

    def merge(self, later: "IrregularSums") -> "IrregularSums":
        for index, gradient in later.gradients.items():
            own = self.gradients.get(index)
            self.gradients[index] = gradient if own is None else add_gradients(own, gradient)
        for index, update in later.buffers.items():
            earlier = self.buffers.get(index)
            self.buffers[index] = update if earlier is None else earlier.followed_by(update)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled sparse tensor returns to its sender's GPU, and torch keeps it for ever.
        gradients = {
            index: (each.indices(), each.values(), each.shape) if each.is_sparse else each
            for index, each in self.gradients.items()
        }
        return _rebuild_sums, (gradients, self.buffers)


def _rebuild_sums(gradients: dict[int, Any], buffers: dict[int, BufferUpdate]) -> IrregularSums:
    for index, each in gradients.items():
        if isinstance(each, tuple):
            gradients[index] = torch.sparse_coo_tensor(
                *each, check_invariants=False, is_coalesced=True
            )
    return IrregularSums(gradients, buffers)


def add_gradients(one: Tensor, other: Tensor) -> Tensor:
    if one.is_sparse and other.is_sparse:
        return (one + other).coalesce()
    return other + one if one.is_sparse else one + other  # torch wants the dense one first


@dataclass
class MicrobatchRunner:
    parts: ModelParts
    loss_fn: Callable[[Any], Tensor]
    microbatches: Sequence[Any]
    seed_microbatch: Callable[[int], None]
    buffers: BufferSnapshot
    pool: FlatPool
    inspect_first_loss: Callable[[Tensor], None] | None
    index: int = 0  # of the microbatch under way
    losses: dict[int, Tensor] = field(default_factory=dict)
    used: set[int] = field(default_factory=set)  # the parameters with a dense gradient

    def sum_of(self, node: range) -> tuple[FlatGradients, IrregularSums]:
        """Holds one sum for each level of the tree, at most."""
        if len(node) == 1:
            dense, irregular = self._run(node.start)
            flat = self.pool.take()
            flat.assign(dense)
            return flat, irregular
        left, right = tree.halves(node)
        flat, irregular = self.sum_of(left)
        if len(right) == 1:
            dense, later = self._run(right.start)
            flat.add(dense)
        else:
            other, later = self.sum_of(right)
            flat.merge(other)
            self.pool.free.append(other)
        return flat, irregular.merge(later)

    def _run(self, index: int) -> tuple[dict[int, Tensor], IrregularSums]:
        self.index = index
        self.seed_microbatch(index)
        torch.clear_autocast_cache()  # an outer autocast would keep earlier casts of the weights
        self._backward(self.loss_fn(aligned(self.microbatches[index])))
        dense, irregular = {}, IrregularSums(buffers=self.buffers.take_updates())
        for place, parameter in enumerate(self.parts.parameters):
            if (gradient := parameter.grad) is None:
                continue
            # Autograd can't add the next one for us: under reentrant checkpointing it would add
            # that in pieces, which rounds otherwise.
            parameter.grad = None
            if gradient.is_sparse:
                irregular.gradients[place] = gradient.detach().coalesce()
            elif self.parts.specs[place] is None:
                irregular.gradients[place] = gradient.detach()
            else:
                dense[place] = gradient.detach() if gradient.requires_grad else gradient
        self.used.update(dense)
        return dense, irregular

    def _backward(self, loss: Tensor) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"loss_fn must return a tensor with one element, not {got}")
        if self.inspect_first_loss and not self.losses:
            self.inspect_first_loss(loss)
        device = self.parts.parameters[0].device
        self.losses[self.index] = loss.detach().reshape(()).to(device, torch.float64, copy=True)
        if loss.requires_grad:
            is_cast = torch.is_autocast_enabled(device.type)
            with (
                torch.autocast(device.type, enabled=False) if is_cast else contextlib.nullcontext()
            ):
                (loss / len(self.microbatches)).backward()


def leaves_under(loss: Tensor) -> list[Tensor]:
    nodes, seen = [loss.grad_fn], {None, loss.grad_fn}
    for node in nodes:
        for child, _ in node.next_functions if node else ():
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    leaves = (getattr(node, "variable", None) for node in nodes)
    return [leaf for leaf in leaves if leaf is not None]
