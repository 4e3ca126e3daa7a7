"""Errors that a user can fix."""

from rankwise.comm import RankwiseError

# In characters. A message may quote a user's whole input.
_LONGEST_REASON = 1200


class RequestError(RankwiseError, ValueError):
    """One request can't be served. `field` names what is wrong with it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def reason_of(error: BaseException | str) -> str:
    """A library's error on one line. A long one keeps both ends, as the cause may be at either."""
    reason = " ".join(str(error).split())
    if isinstance(error, BaseException):
        if not reason or isinstance(error, KeyError):  # whose message is only the key
            reason = f"{type(error).__name__} {reason}".strip()
        if error.__cause__ and (cause := " ".join(str(error.__cause__).split())) not in reason:
            reason += f" Caused by: {cause}"
    if len(reason) <= _LONGEST_REASON:
        return reason
    return f"{reason[: _LONGEST_REASON // 2]} ... {reason[-_LONGEST_REASON // 2 :]}"
