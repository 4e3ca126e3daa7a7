"""The server's queue of grammars to check, with real subprocesses."""

import asyncio

from llguidance import LLMatcher

from rankwise.serve._api import grammar_checker
from rankwise.serve._api.errors import Busy
from rankwise.serve._errors import RequestError


def test_only_different_grammars_fill_the_queue_and_each_gets_its_own_verdict(monkeypatch):
    monkeypatch.setattr(grammar_checker, "MAX_WAITING", 2)

    async def outcomes(queue, *patterns):
        checks = [queue.check(LLMatcher.grammar_from_regex(each), "field") for each in patterns]
        return list(map(type, await asyncio.gather(*checks, return_exceptions=True)))

    queue, fine = grammar_checker.GrammarChecker(), type(None)
    found = asyncio.run(outcomes(queue, *"a" * 20, "(", "b"))
    assert found == [*[fine] * 20, RequestError, Busy]
    assert asyncio.run(outcomes(queue, "b", "c", "a", "(")) == [fine, fine, fine, RequestError]
