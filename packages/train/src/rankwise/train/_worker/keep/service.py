"""What the driver asks of a worker's memory between attempts."""

import contextlib
import threading

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.channels import Address, Peer, Reader, Writer, open_reader, open_writer
from rankwise.comm.runtime.platform import Place
from rankwise.train._worker.keep.memory import Holdings, memory
from rankwise.train._worker.keep.plan import CommitInfo, Inventory


def reopen(commit: CommitInfo | None, more: Holdings) -> None:
    memory.reopen(commit, more)


def seal() -> Inventory:
    return memory.seal()


def export(wanted: Inventory) -> Holdings:
    return memory.held.only(wanted)


def open_channels(driver_place: Place, answers: Address) -> Address:
    """Answers calls on a thread of its own, since the worker's ordinary calls may be stuck, as in
    a backend's start or shutdown."""
    driver = Peer(-1, "the driver")
    reader, writer = open_reader(driver, Place.here(), driver_place), open_writer(driver, answers)
    threading.Thread(
        target=_answer, args=(reader, writer), name="rankwise-keep", daemon=True
    ).start()
    return reader.address


def _answer(reader: Reader, writer: Writer) -> None:
    with contextlib.suppress(RankwiseError), contextlib.closing(reader), contextlib.closing(writer):
        while True:
            function, *args = reader.recv()
            writer.send(function(*args))
