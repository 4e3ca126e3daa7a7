"""Checking requests' grammars on dedicated threads, so that other requests don't wait."""

import hashlib
from collections import Counter

from rankwise.comm.runtime.platform import usable_cores
from rankwise.serve._api.errors import Busy
from rankwise.serve._api.thread_pools import ThreadPool
from rankwise.serve._frontend.grammars import CPU_SECONDS, TOO_COSTLY, problem_with, unenforceable

QUICK_CPU_SECONDS = 0.2
MAX_WAITING, MAX_WAITING_SLOW = 512, 16  # different grammars
_MOST_REMEMBERED = 1024


class _CheckQueue:
    def __init__(self, cpu_seconds: float, threads: int, most: int) -> None:
        self.cpu_seconds, self.most = cpu_seconds, most
        self.pool = ThreadPool("grammar-check", threads)
        self.waiting: Counter[bytes] = Counter()  # requests, by their grammar's digest


class GrammarChecker:
    """Each grammar first gets a short CPU limit, so that ordinary ones never wait for slow ones."""

    def __init__(self) -> None:
        cores = usable_cores()
        self._quick = _CheckQueue(QUICK_CPU_SECONDS, max(2, cores // 4), MAX_WAITING)
        self._slow = _CheckQueue(CPU_SECONDS, max(1, cores // 8), MAX_WAITING_SLOW)
        # By digest and CPU seconds, oldest first.
        self._problems: dict[tuple[bytes, float], str | None] = {}

    async def check(self, grammar: str, field: str) -> None:
        problem = await self._check_in(self._quick, grammar)
        if problem == TOO_COSTLY:
            problem = await self._check_in(self._slow, grammar)
        if problem:
            raise unenforceable(problem, field)

    async def _check_in(self, queue: _CheckQueue, grammar: str) -> str | None:
        digest = hashlib.sha256(grammar.encode()).digest()
        key, problems = (digest, queue.cpu_seconds), self._problems

        def check_once() -> str | None:
            try:
                return problems[key]  # from a request that was ahead of this one
            except KeyError:
                return problems.setdefault(key, problem_with(grammar, queue.cpu_seconds))

        if key in problems:
            return problems[key]
        if digest not in queue.waiting and len(queue.waiting) >= queue.most:
            raise Busy(f"{queue.most} other schemas wait to be compiled")
        queue.waiting[digest] += 1
        try:
            return await queue.pool.run(check_once)
        finally:
            queue.waiting -= Counter([digest])
            for old in list(problems)[:-_MOST_REMEMBERED]:
                del problems[old]
