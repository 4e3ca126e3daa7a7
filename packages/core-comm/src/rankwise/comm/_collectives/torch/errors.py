"""Our errors in a form that `except RuntimeError` catches too, as it does Gloo's."""

import torch.distributed as dist

from rankwise.comm import _errors


class PeerLostError(_errors.PeerLostError, dist.DistBackendError):
    pass


class CollectiveTimeoutError(_errors.CollectiveTimeoutError, dist.DistBackendError):
    pass


class CollectiveMismatchError(_errors.CollectiveMismatchError, dist.DistBackendError):
    pass


class ClosedError(_errors.ClosedError, dist.DistBackendError):
    pass


_FORMS: dict[type[BaseException], type[Exception]] = {
    form.__bases__[0]: form
    for form in (PeerLostError, CollectiveTimeoutError, CollectiveMismatchError, ClosedError)
}
# torch's own tests, and so perhaps scripts, know a timeout by the bare word.
_TIMED_OUT = "the timeout has passed: "


def for_torch(error: BaseException) -> BaseException:
    if (form := _FORMS.get(type(error))) is None:
        return error
    message = str(error)
    if form is CollectiveTimeoutError:
        message = _TIMED_OUT + message.removeprefix(_TIMED_OUT)
    converted = form(message)
    vars(converted).update(vars(error))
    return converted.with_traceback(error.__traceback__)
