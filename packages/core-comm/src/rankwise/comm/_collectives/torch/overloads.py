"""The short forms of a process group's methods, such as `allreduce(tensor, op, timeout)`.

Each function here has a short form's parameters, and gives the arguments of the long form, which
takes lists of tensors and an options object.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

from torch import Tensor
from torch._C import _distributed_c10d as c10d

from rankwise.comm._collectives.control.watch import INTERRUPTED
from rankwise.comm._collectives.torch.tensors import Tensors

F = TypeVar("F", bound=Callable[..., Any])
Timeout = timedelta | None
Arguments = tuple[Any, ...]

_SUM = c10d.ReduceOp.SUM
_OPTIONS = frozenset(kind for name, kind in vars(c10d).items() if name.endswith("Options"))


def entry(
    short_form: Callable[..., Arguments] | None = None, needs_tensor: bool = True
) -> Callable[[F], F]:
    """Lets a method take its short form, and makes an interrupt in it break the group.

    `managed._broken_by_interrupts` says why.
    """

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                if short_form is not None and _is_short(args, kwargs, needs_tensor):
                    return method(self, *short_form(*args, **kwargs))
                return method(self, *args, **kwargs)
            except Exception:
                raise
            except BaseException as interrupt:
                watch = self._executor.watch
                watch.closed_reason = watch.closed_reason or INTERRUPTED
                self._executor.fail(interrupt)
                raise

        return cast(F, call)

    return decorate


def _is_short(args: Arguments, kwargs: dict[str, Any], needs_tensor: bool) -> bool:
    """A short form has no options and, if `needs_tensor`, a tensor that is in no list."""
    if "opts" in kwargs or (args and type(args[-1]) in _OPTIONS):
        return False
    return not needs_tensor or any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))


def _options(kind: Callable[[], Any], timeout: Timeout, **fields: Any) -> Any:
    options = kind()
    if timeout is not None:
        options.timeout = timeout
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def allreduce(
    tensors: Any = None, op: Any = _SUM, timeout: Timeout = None, *, tensor: Any = None
) -> Arguments:
    if (tensors is None) == (tensor is None):
        raise TypeError("allreduce() takes a tensor, or a list of tensors")
    given = tensor if tensors is None else tensors
    return given, _options(c10d.AllreduceOptions, timeout, reduceOp=op)


def broadcast(tensor: Tensor, root: int, timeout: Timeout = None) -> Arguments:
    return [tensor], _options(c10d.BroadcastOptions, timeout, rootRank=root)


def reduce(tensor: Tensor, root: int, op: Any = _SUM, timeout: Timeout = None) -> Arguments:
    return [tensor], _options(c10d.ReduceOptions, timeout, rootRank=root, reduceOp=op)


def allgather(output_tensors: Tensors, input_tensor: Tensor, timeout: Timeout = None) -> Arguments:
    return [output_tensors], [input_tensor], _options(c10d.AllgatherOptions, timeout)


def gather(
    output_tensors: Tensors, input_tensor: Tensor, root: int, timeout: Timeout = None
) -> Arguments:
    return [output_tensors], [input_tensor], _options(c10d.GatherOptions, timeout, rootRank=root)


def scatter(
    output_tensor: Tensor, input_tensors: Tensors, root: int, timeout: Timeout = None
) -> Arguments:
    return [output_tensor], [input_tensors], _options(c10d.ScatterOptions, timeout, rootRank=root)


def reduce_scatter(
    output: Tensor, input: Tensors, op: Any = _SUM, timeout: Timeout = None
) -> Arguments:
    return [output], [input], _options(c10d.ReduceScatterOptions, timeout, reduceOp=op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
    timeout: Timeout = None,
) -> Arguments:
    options = _options(c10d.AllToAllOptions, timeout)
    return output, input, output_split_sizes, input_split_sizes, options


def barrier(timeout: Timeout = None) -> Arguments:
    return (_options(c10d.BarrierOptions, timeout),)
