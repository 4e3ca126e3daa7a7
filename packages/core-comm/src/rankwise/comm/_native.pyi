from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from typing_extensions import Buffer

RING_HEADER_BYTES: int
GROUP_HEADER_BYTES: int
SLOT_BYTES: int

NativeEngine: Callable[..., Any]  # `_collectives/backends/native/engine.py` documents it

def reduce(result: int, sources: list[int], count: int, dtype: int, op: int, /) -> None: ...
def memory_at(address: int, size: int, /) -> memoryview:
    """A view that does not keep its memory alive."""

def copy_uncached(target: int, source: int, size: int, /) -> None: ...
def die_with_parent() -> None: ...
def now() -> float:
    """The clock of every deadline, in seconds. Readings can't be compared between processes.

    It stops while this process is suspended, bar 0.2 s, so that a suspended job doesn't time out.
    """

class Channel:
    """One end of a channel. No signal handler can make it lose or repeat part of a message.

    It raises what the subclass's `_closed`, `_left` and `_lost` return. A ring also calls
    `_peer_error` when a wait runs out, and `_spill_at` or `_spill_for` for a large message.
    """

    count: int  # of the messages taken or put

    def take(self, seconds: float, /) -> list[bytearray] | None:
        """A reader's next message, or None after at most `seconds`.

        After the last message, raises ClosedError if the writer closed or PeerLostError if it died.
        """

    def put(self, frames: list[Any], seconds: float, /) -> bool:
        """Writes a whole message, or nothing if there is no room after at most `seconds`.

        A message of any size fits once the earlier ones have been read.
        """

    def _attach_ring(self, segment: Buffer, is_writer: bool, /) -> None: ...
    def _attach_socket(self, socket: int, events: int, is_writer: bool, /) -> None: ...
    def _detach(self) -> None: ...

def load_zeromq(extension: bytes, /) -> bool:
    """Whether libzmq's functions were found through this file of pyzmq, which must be loaded."""

def set_codec(
    encode_object: Callable[[object], list[Any]],
    decode_object: Callable[[Sequence[bytearray]], Any],
    /,
) -> None: ...
def encode(value: object, /) -> list[Any]:
    """The frames may share memory with `value`, so send them before `value` changes."""

def decode(frames: Sequence[bytearray], /) -> Any:
    """The value takes over the frames' memory."""

def run_steps(
    steps: tuple[tuple[Any, ...], ...],
    slots: list[Any],
    hooks: object,
    failure_type: type,
    acquire: Callable[[], object],
    release: Callable[[], object],
    record: Callable[[int, int, int, int], None] | None,
    pause: float,
    /,
) -> NoReturn: ...

class Execution:
    def __init__(self, collector: Any, /) -> None: ...

class DriverEnds:
    """The driver's channel ends. Nothing is sent or read once `failure` is set."""

    writers: Sequence[Any]
    readers: Sequence[Any]
    failure: Exception | None
    submitted: int

class InputSender:
    """Calls the subclass's `_drain`, `_put_failed` and `_reentered`. `lock` is an RLock."""

    @property
    def unsent(self) -> Execution | None:
        """An execution that has reached only some of its actors."""

    def __init__(
        self, ends: DriverEnds, pending: deque[Any], lock: Any, pause: float, /
    ) -> None: ...
    def send(self, execution: Execution | None, messages: list[Any], /) -> None:
        """Sends the rest of `unsent`, and then `messages`, one to each writer.

        An execution joins `pending` once all of its messages have gone.
        """

    def allow_plain(
        self, execution_class: type[Execution], collector: Any, unread: dict[Any, int], /
    ) -> None:
        """For a graph with one writer, which takes the one argument."""

    def send_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        """Encodes and sends a lone simple value, and returns its new execution.

        For any other call, after a failure, or while `unread` has entries, it returns None.
        """

class OutputReceiver:
    """Calls the subclass's `_buffer`, `_finish`, `_out_of_step` and `_reentered`."""

    has_lone_output: bool  # if so, `collect` decodes a wanted output that is a simple value

    def __init__(
        self, ends: DriverEnds, pending: deque[Any], lock: Any, pause: float, /
    ) -> None: ...
    def collect(self, pause: float, wanted: Execution | None, is_delegate: bool, /) -> bool | None:
        """Reads the outputs of the oldest pending execution, unless `wanted` is done.

        False if `pause` runs out. If another thread is reading, a delegate waits for its turn,
        and any other caller gets None.
        """
