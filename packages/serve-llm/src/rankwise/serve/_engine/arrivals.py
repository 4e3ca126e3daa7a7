"""From a request's arrival to its sequences. Its grammars are compiled on the way."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._engine.guides import Guides
from rankwise.serve._engine.protocol import Add, Vocabulary
from rankwise.serve._engine.sequence import Sequence


class Arrivals:
    """Only requests with a grammar wait here, so that compiling one delays no step."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._compiler = SerialExecutor("rankwise-grammars")
        self._compiling: list[tuple[Add, Future[None]]] = []  # oldest first
        self.waiting: set[int] = set()  # their jobs, less the cancelled

    def learn(self, vocabulary: Vocabulary) -> None:
        self._guides = Guides(vocabulary)

    def compile(self, order: Add) -> None:
        self.waiting.update(job.id for job in order.jobs)
        compiled = self._compiler.submit(self._compile, order)
        self._compiling.append((order, compiled))
        compiled.add_done_callback(lambda _: self._wake())

    def _compile(self, order: Add) -> None:
        if any(job.id in self.waiting for job in order.jobs):
            self._guides.compile_ahead(order.grammars)

    def take_compiled(self) -> Iterator[tuple[Add, BaseException | None]]:
        while self._compiling and self._compiling[0][1].done():
            order, compiled = self._compiling.pop(0)
            jobs = [job for job in order.jobs if job.id in self.waiting]
            self.waiting.difference_update(job.id for job in jobs)
            yield Add(jobs, order.grammars), compiled.exception()

    def sequences(self, order: Add) -> Iterator[Sequence]:
        digests: dict[int, list[bytes]] = {}  # by the prompt's identity
        for job in order.jobs:
            guide = None
            if job.grammar is not None:
                guide = functools.partial(self._guides.start, order.grammars[job.grammar])
            sequence = Sequence(job, guide, digests.setdefault(id(job.prompt), []))
            sequence.order = order
            yield sequence

    def close(self) -> None:
        self._compiler.stop()
