"""The process's resource limits: raising them, and explaining the errors that they cause."""

import contextlib
import errno
import os
import resource
from collections.abc import Iterator

import psutil

from rankwise.comm._errors import RankwiseError, describe

# Not the hard limit, which may be a billion: some child programs close every number below it.
_WANTED_DESCRIPTORS = 65_536


class ShortageError(RankwiseError, OSError):
    """The operating system refused a resource."""


def prepare_process() -> None:
    """Points closed standard streams at /dev/null, and raises the open-file limit. Idempotent."""
    # Otherwise one of our sockets could become descriptor 1 or 2, and get what libraries print.
    with contextlib.suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, _WANTED_DESCRIPTORS)):
        with contextlib.suppress(OSError, ValueError):  # a sandbox may forbid it
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def open_descriptors() -> int:
    return psutil.Process().num_fds()


def explain_shortage(error: BaseException) -> BaseException:
    """If `error` means that a resource ran out, a ShortageError with the remedy; else `error`."""
    if isinstance(error, RankwiseError) or (number := _error_number(error)) is None:
        return error
    shortage = ShortageError(f"process {os.getpid()} {describe_shortage(number)}")
    shortage.errno, shortage.__cause__ = number, error
    return shortage


def raise_if_shortage(error: BaseException) -> None:
    if (explained := explain_shortage(error)) is not error:
        raise explained from error


@contextlib.contextmanager
def explaining_shortages() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_shortage(error)
        raise


def describe_shortage(number: int) -> str:
    if number == errno.EMFILE:
        return (
            f"ran out of file descriptors at its limit of {descriptor_limit():,} open files; "
            "raise the hard limit, with `ulimit -n` or Docker's `--ulimit nofile`"
        )
    if number == errno.ENFILE:
        return "found the machine out of file descriptors; raise `fs.file-max`"
    if number == errno.EAGAIN:
        return (
            "could not start another process or thread; raise `ulimit -u`, `ulimit -v` or the "
            "container's limit on processes"
        )
    return (
        "was refused memory; raise `ulimit -v`, `vm.max_map_count` or the container's memory limit"
    )


def _error_number(error: BaseException) -> int | None:
    numbers = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
    if isinstance(error, OSError):
        return error.errno if error.errno in numbers else None
    # Python's threads, ZeroMQ, Gloo and torch's stores give the cause only as text.
    texts = {os.strerror(errno.ENFILE): errno.ENFILE, os.strerror(errno.EMFILE): errno.EMFILE}
    texts["can't start new thread"] = errno.EAGAIN
    if not isinstance(error, RuntimeError) and type(error).__module__ != "zmq.error":
        return None
    message = describe(error).lower()
    return next((number for text, number in texts.items() if text.lower() in message), None)
