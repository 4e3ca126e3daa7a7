"""Errors that a user can mend."""

from rankwise.comm import RankwiseError


class SetupError(RankwiseError, ValueError):
    """The model can't be served as asked."""


class RequestError(RankwiseError, ValueError):
    """One request can't be served. `field` names what is wrong with it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def first_line(error: BaseException | str) -> str:
    """Libraries explain at length; a user gets one line."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
