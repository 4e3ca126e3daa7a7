"""Both ends of the channels that carry chunks, as raw bytes."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait

import torch
from torch import Tensor

from rankwise.comm._errors import PeerLostError, RankwiseError
from rankwise.comm.runtime.channels import Address, Peer, Reader, Writer, open_reader, open_writer
from rankwise.comm.runtime.failures import Deadline
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.resharding import boxes
from rankwise.comm.runtime.resharding.protocol import Routes, trainer_name
from rankwise.comm.runtime.tensors import memory_of
from rankwise.comm.runtime.threads import start_call, wait_for_futures

_RING_BYTES = 8 * boxes.PIECE_BYTES

BoxedTensor = tuple[boxes.Box, Tensor]  # a box of some larger tensor, and its values


@contextlib.contextmanager
def sending(held: Sequence[BoxedTensor], plan: Routes, deadline: Deadline) -> Iterator[None]:
    """Sends every chunk, or stops at the deadline. The channels stay open to flush in the block."""
    dtype: torch.dtype = getattr(torch, plan.dtype)
    with contextlib.ExitStack() as opened:
        streams = []
        for route in plan.routes:
            writer = open_writer(Peer(route.rank, route.name), route.address)
            opened.callback(writer.close)
            streams.append(zip(itertools.repeat(writer), _views(held, route.chunks, dtype)))
        # Round-robin, so that the receivers copy at the same time.
        turns = itertools.chain.from_iterable(itertools.zip_longest(*streams))
        for writer, view in filter(None, turns):
            if not _put(writer, view.to(dtype).cpu().contiguous(), deadline):
                break
        yield


def _views(
    held: Sequence[BoxedTensor], chunks: Sequence[boxes.TransferChunk], dtype: torch.dtype
) -> Iterator[Tensor]:
    for chunk in chunks:
        outer, tensor = held[chunk.held]
        for piece in boxes.pieces(chunk.box, dtype.itemsize):
            yield tensor[boxes.within(piece, outer)]


def _put(writer: Writer, tensor: Tensor, deadline: Deadline) -> bool:
    while not writer.put([memory_of(tensor)], deadline.pause()):
        if deadline.passed():
            return False
    return True


class _UntilSet(Deadline):
    def __init__(self, event: threading.Event) -> None:
        super().__init__(None)
        self._event = event

    def passed(self) -> bool:
        return self._event.is_set()


class ChunkSender:
    """Sends in the background. Close it once the receivers have everything, or to give up."""

    def __init__(self, held: Sequence[BoxedTensor], plan: Routes) -> None:
        self._closed = threading.Event()
        self._sent = start_call("rankwise-chunks", self._run, held, plan)

    def _run(self, held: Sequence[BoxedTensor], plan: Routes) -> None:
        with sending(held, plan, _UntilSet(self._closed)):
            self._closed.wait()

    def check(self, seconds: float = 0.0) -> None:
        """Raises if the sending has failed, or does so within `seconds`."""
        if wait_for_futures([self._sent], seconds):
            self._sent.result()

    def close(self) -> None:
        self._closed.set()


class ChunkReceiver:
    """Fills `wanted` in the background, with a channel and a thread for each sender."""

    def __init__(
        self,
        wanted: Sequence[BoxedTensor],
        senders: Mapping[int, tuple[Place, Sequence[boxes.TransferChunk]]],
        silence_seconds: float,
        name_of: Callable[[int], str] = trainer_name,
    ) -> None:
        self._wanted, self._silence_seconds = wanted, silence_seconds
        self._readers: list[Reader] = []
        self._arrivals: list[Future[None]] = []
        self.addresses: dict[int, Address] = {}  # by sender
        here = Place.here()
        try:
            for rank, (there, chunks) in senders.items():
                reader = open_reader(Peer(rank, name_of(rank)), here, there, _RING_BYTES)
                self._readers.append(reader)
                self.addresses[rank] = reader.address
                self._arrivals.append(arrival := Future[None]())
                threading.Thread(
                    target=self._run, args=(arrival, reader, chunks), daemon=True
                ).start()
        except BaseException:
            self.close()
            raise

    def _run(
        self, arrival: Future[None], reader: Reader, chunks: Sequence[boxes.TransferChunk]
    ) -> None:
        try:
            self._fill(reader, chunks)
            arrival.set_result(None)
        except Exception as error:
            # A traceback would keep the tensors' memory until the next garbage collection.
            arrival.set_exception(error.with_traceback(None))

    def _fill(self, reader: Reader, chunks: Sequence[boxes.TransferChunk]) -> None:
        for chunk in chunks:
            outer, tensor = self._wanted[chunk.wanted]
            for piece in boxes.pieces(chunk.box, tensor.itemsize):
                target, frames = tensor[boxes.within(piece, outer)], self._take(reader)
                if [len(frame) for frame in frames] != [target.nbytes]:
                    raise RankwiseError(
                        f"{reader.peer.name} sent a message of the wrong size; run the same "
                        "version of Rankwise in the trainer and the server"
                    )
                if target.is_contiguous():  # torch would wake its threads, which then spin
                    memory_of(target)[:] = frames[0]
                else:
                    target.copy_(torch.frombuffer(frames[0], dtype=tensor.dtype).view_as(target))

    def _take(self, reader: Reader) -> list[bytearray]:
        deadline = Deadline(self._silence_seconds)
        while (frames := reader.take(deadline.pause())) is None:
            if deadline.passed():
                raise PeerLostError(
                    f"{reader.peer.name} sent nothing for {self._silence_seconds:g} s; look for "
                    "a frozen process, or a firewall between the hosts",
                    reader.peer.rank,
                )
        return frames

    def is_complete(self, seconds: float) -> bool:
        """Waits for at most `seconds`. Raises if a sender has failed."""
        done, pending = wait(self._arrivals, seconds, FIRST_EXCEPTION)
        for arrival in done:
            arrival.result()
        return not pending

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
        self._wanted = ()
