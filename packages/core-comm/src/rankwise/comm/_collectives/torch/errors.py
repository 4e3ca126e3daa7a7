"""Our errors as subclasses of torch's too, so `except RuntimeError` catches them as with Gloo."""

import torch.distributed as dist

from rankwise.comm import _errors


class TorchPeerLostError(_errors.PeerLostError, dist.DistBackendError):
    pass


class TorchCollectiveTimeoutError(_errors.CollectiveTimeoutError, dist.DistBackendError):
    pass


class TorchCollectiveMismatchError(_errors.CollectiveMismatchError, dist.DistBackendError):
    pass


class TorchClosedError(_errors.ClosedError, dist.DistBackendError):
    pass


_TORCH_TYPES: dict[type[BaseException], type[Exception]] = {
    _errors.PeerLostError: TorchPeerLostError,
    _errors.CollectiveTimeoutError: TorchCollectiveTimeoutError,
    _errors.CollectiveMismatchError: TorchCollectiveMismatchError,
    _errors.ClosedError: TorchClosedError,
}
# torch's own tests, and perhaps users' scripts, look for the word "timeout" in the message.
_TIMED_OUT = "the timeout has passed: "


def for_torch(error: BaseException) -> BaseException:
    if (torch_type := _TORCH_TYPES.get(type(error))) is None:
        return error
    message = str(error)
    if torch_type is TorchCollectiveTimeoutError:
        message = _TIMED_OUT + message.removeprefix(_TIMED_OUT)
    converted = torch_type(message)
    vars(converted).update(vars(error))
    return converted.with_traceback(error.__traceback__)
