"""`accumulate_gradients`: one step's gradient, with the same bits on any number of ranks."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.failures import describe
from rankwise.train._errors import logger
from rankwise.train._gradients import exchange, reduction, seeding, tree
from rankwise.train._gradients.agreement import RankAgreement
from rankwise.train._gradients.alignment import align_weights
from rankwise.train._gradients.buffers import BufferSnapshot
from rankwise.train._gradients.flat import FlatGradients, FlatLayout, FlatPool
from rankwise.train._gradients.group import DefaultGroup
from rankwise.train._gradients.partial_sums import MicrobatchRunner, add_gradients, leaves_under
from rankwise.train._gradients.parts import ModelParts

T = TypeVar("T")


class _ModelHistory:
    """What is kept of a model between its steps."""

    def __init__(self) -> None:
        # By process group, so that old and new ranks count alike.
        self.calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.pool: FlatPool | None = None
        self.steps = 0
        self.has_warned_of_buffers = False

    def pool_for(self, parts: ModelParts, ranks: int) -> FlatPool:
        pool = self.pool
        if pool is None or (pool.layout.specs, pool.layout.ranks) != (parts.specs, ranks):
            pool = self.pool = FlatPool(FlatLayout(parts.specs, ranks))
        return pool


_histories: weakref.WeakKeyDictionary[nn.Module, _ModelHistory] = weakref.WeakKeyDictionary()


def accumulate_gradients(
    model: nn.Module, loss_fn: Callable[[T], Tensor], microbatches: Sequence[T], *, seed: int
) -> Tensor:
    """Adds the microbatches' mean gradient to `.grad` on every rank, and returns their mean loss.

    The bits don't depend on the number of ranks. `model` is a plain module, not one in DDP.
    Every rank passes the same `microbatches` and `seed`, and calls `loss_fn(microbatches[i])` only
    for its own `i`, with the global random generators seeded from `(seed, i)`.

    It sets torch's thread count to that of `enable_reproducibility`, or to 1, and leaves it so.
    """
    seed, parts, group = seeding.as_integer("seed", seed), ModelParts(model), DefaultGroup()
    _check_microbatches(microbatches)
    history, device = _histories.setdefault(model, _ModelHistory()), parts.parameters[0].device
    seeding.fix_thread_count(
        may_warn=group.rank == 0 and not history.steps and device.type == "cpu"
    )
    align_weights(parts.weights(with_frozen=True).values())
    agreement, call = RankAgreement(group, parts, microbatches, seed), 0
    if group.size > 1:
        if not (call := history.calls.get(group.handle, 0)):
            agreement.start()
        history.calls[group.handle] = call + 1

    leaves: list[weakref.ref[Tensor]] = []

    def inspect(loss: Tensor) -> None:
        leaves.extend(map(weakref.ref, leaves_under(loss)))

    pool, buffers = history.pool_for(parts, group.size), BufferSnapshot(parts.buffers, device)
    with (
        seeding.seeded(seed, {parameter.device for parameter in parts.parameters}) as reseed,
        _gradients_set_aside(parts, buffers),
    ):
        first = inspect if group.rank == 0 and not history.steps else None
        runner = MicrobatchRunner(parts, loss_fn, microbatches, reseed, buffers, pool, first)
        flat, summary = _sum_everywhere(group, agreement, call, runner, history)
    _warn_of_other_leaves(leaves, parts)
    if not summary.used and not summary.irregular.gradients:
        raise RuntimeError(
            "no microbatch gave any of the model's parameters a gradient; loss_fn must compute "
            "its loss from this model, outside torch.no_grad()"
        )
    _add_to_grad(parts, flat, summary)
    buffers.apply(summary.irregular.buffers)
    history.steps += 1
    pool.lent = flat
    if device.type != "cpu":  # its allocator caches, and the optimiser's step needs the room
        history.pool = None
    is_double = parts.parameters[0].dtype == torch.float64
    dtype = torch.float64 if is_double else torch.float32
    return torch.tensor(summary.mean_loss, dtype=dtype, device="cpu")


def _check_microbatches(microbatches: Sequence[Any]) -> None:
    is_indexed = hasattr(microbatches, "__len__") and hasattr(microbatches, "__getitem__")
    if not is_indexed or isinstance(microbatches, Mapping):
        raise TypeError(
            "microbatches must be a sequence, such as a list, so that each rank can pick its own; "
            f"a {type(microbatches).__name__} is not"
        )
    if not len(microbatches):
        raise ValueError("microbatches is empty")


@contextlib.contextmanager
def _gradients_set_aside(parts: ModelParts, buffers: BufferSnapshot) -> Iterator[None]:
    """Leaves `.grad` and the buffers as they were, even after an error."""
    before = [parameter.grad for parameter in parts.parameters]
    try:
        for parameter in parts.parameters:
            parameter.grad = None
        yield
    except BaseException:
        buffers.take_updates()
        raise
    finally:
        for parameter, gradient in zip(parts.parameters, before, strict=True):
            parameter.grad = gradient


def _sum_everywhere(
    group: DefaultGroup,
    agreement: RankAgreement,
    call: int,
    runner: MicrobatchRunner,
    history: _ModelHistory,
) -> tuple[FlatGradients, exchange.StepSummary]:
    count, pool = len(runner.microbatches), runner.pool
    nodes, weights = (
        tree.subtrees_by_rank(count, group.size)[group.rank],
        agreement.weights_digest(call),
    )
    try:
        with _watching_for_state(runner.parts, history):
            sums = {node: runner.sum_of(node) for node in nodes}
    except Exception as error:
        error.add_note(f"in microbatch {runner.index} of {count}, on rank {group.rank}")
        reason = f"microbatch {runner.index} raised {type(error).__name__}: {describe(error)}"
        # So that no rank waits, and the group stays usable. If it is broken, this error says more.
        with contextlib.suppress(RankwiseError, RuntimeError):
            agreement.gather((weights, reason))
        raise
    mine = exchange.RankSums.of(runner, {node: each for node, (_, each) in sums.items()})
    digests, by_rank = zip(*agreement.gather((weights, mine)), strict=True)
    summary = exchange.summarise(count, list(by_rank))
    agreement.check_weights(digests)
    flats = [flat for flat, _ in sums.values()]
    result = flats[0] if flats else pool.take()
    if group.size > 1:
        for index, vector in enumerate(result.vectors):
            reduction.all_reduce(
                group, pool, count, [flat.vectors[index] for flat in flats], vector
            )
    pool.free += flats[1:]
    return result, summary


@contextlib.contextmanager
def _watching_for_state(parts: ModelParts, history: _ModelHistory) -> Iterator[None]:
    """Finds what a microbatch leaves behind for the next one on its rank, and can't be undone."""
    parameters = parts.trained | parts.frozen
    versions = {name: parameter._version for name, parameter in parameters.items()}
    transient = {
        path: (buffer, buffer._version)
        for path, (module, name) in parts.transient_buffers.items()
        if (buffer := module._buffers[name]) is not None and not buffer.is_inference()
    }
    yield
    for name, version in versions.items():
        if parameters[name]._version != version:
            raise RuntimeError(
                f"loss_fn changed the parameter {name}, as an embedding's max_norm does, so the "
                "result would depend on the number of workers; change it between steps instead"
            )
    for path, (buffer, version) in transient.items():
        module, name = parts.transient_buffers[path]
        has_changed = module._buffers[name] is not buffer or buffer._version != version
        if has_changed and not history.has_warned_of_buffers:
            history.has_warned_of_buffers = True
            logger.warning(
                "the forward pass changed %s, a buffer that is not in the state dict; unless it "
                "is only a cache, make it persistent, or the weights depend on the worker count",
                path,
            )


def _warn_of_other_leaves(leaves: list[weakref.ref[Tensor]], parts: ModelParts) -> None:
    """A leaf that has outlived its microbatch with a gradient is probably being trained."""
    own = {id(parameter) for parameter in parts.parameters}
    for reference in leaves:
        if (leaf := reference()) is not None and id(leaf) not in own and leaf.grad is not None:
            logger.warning(
                "the loss depends on a parameter of shape %s that is not the model's, so its "
                "gradient is only this rank's; to train it, pass one module that holds it too",
                tuple(leaf.shape),
            )
            return


def _add_to_grad(parts: ModelParts, flat: FlatGradients, summary: exchange.StepSummary) -> None:
    for index, parameter in enumerate(parts.parameters):
        mean = flat.views[index].detach() if summary.used >> index & 1 else None
        if (irregular := summary.irregular.gradients.get(index)) is not None:
            irregular = irregular.to(parameter.device)
            mean = irregular if mean is None else mean.add_(irregular)
        if mean is None:
            continue
        if parameter.grad is None:
            parameter.grad = mean
        elif parameter.grad.is_sparse:
            parameter.grad = add_gradients(parameter.grad, mean)
        else:
            parameter.grad.add_(mean)
