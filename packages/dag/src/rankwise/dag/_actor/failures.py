"""Whatever a user's code raises in a loop, as a value that can flow on."""

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.failures import Failure


def failure_of(error: BaseException, origin: str) -> Failure:
    try:
        return Failure.of(error, origin)
    except BaseException:  # it lets KeyboardInterrupt through, which here is the error's own doing
        plain = RankwiseError(f"{origin} raised a {type(error).__name__} that can't be described")
        return Failure.of(plain, origin)
