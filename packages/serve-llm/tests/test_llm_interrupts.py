"""Interrupting `LLM`, at every bytecode in turn and with real signals."""

import contextlib
import itertools
import random
import signal
import sys
import threading
import time
from unittest import mock

import psutil
import pytest

from rankwise.comm import ClosedError, WorkerGroup
from rankwise.serve import LLM, SamplingParams
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine import engine, process
from rankwise.serve._engine.launch import start_early
from testkit.interrupts import interrupt_at
from testkit.models import random_tokens, reference_continuation, tiny_checkpoint
from testkit.processes import await_end, eventually
from testkit.signals import alarm

PROMPT = {"prompt_token_ids": random_tokens(20)}
SHORT = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
LONG = SamplingParams(n=64, max_tokens=200, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_checkpoint("llama")) as llm:
        yield llm


@pytest.fixture(scope="module")
def check():
    expected = reference_continuation(tiny_checkpoint("llama"), PROMPT["prompt_token_ids"], 3)

    def check(llm):
        assert llm.generate(PROMPT, SHORT, use_tqdm=False)[0].outputs[0].token_ids == expected

    return check


def workers_of(llm):
    return [w.metadata.pid for w in llm._service.engine_client.engine.executor.group.workers]


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.generate(["a", PROMPT], SHORT),
        lambda llm: llm.chat([{"role": "user", "content": "a"}], SHORT),
    ],
    ids=["generate", "chat"],
)
def test_the_next_call_is_right_wherever_the_interrupt_lands(llm, check, call, stride):
    for step in itertools.count(0, stride):
        if not interrupt_at(step, lambda: call(llm)):
            break
        check(llm)
    assert step > 100
    eventually(lambda: not llm._service.engine_client.engine._sequences)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, SystemExit])
def test_a_signal_aborts_the_requests(llm, check, kind):
    def throw(*_):
        raise kind("from the handler")

    moments = random.Random(0)
    for _ in range(5):
        with pytest.raises(kind, match="the handler"), alarm(moments.uniform(0.001, 0.1), throw):
            llm.generate([PROMPT] * 8, LONG)
        eventually(lambda: not llm._service.engine_client._listeners, 2)
        check(llm)
        assert not llm._service.engine_client.engine._sequences


def test_the_progress_bar_needs_no_working_stderr(llm, monkeypatch):
    with contextlib.suppress(OSError), open("/dev/full", "w") as full:  # closing it raises too
        outputs = []
        for stream in (None, full):
            monkeypatch.setattr(sys, "stderr", stream)
            outputs += llm.generate(PROMPT, SHORT)
    assert len(outputs) == 2


@pytest.mark.heavy
def test_a_signal_handler_may_shut_it_down():
    llm = LLM(tiny_checkpoint("llama"))
    with pytest.raises(ClosedError, match="shut down"), alarm(0.1, lambda *_: llm.shutdown()):
        llm.generate([PROMPT] * 8, LONG)
    await_end(workers_of(llm))


@pytest.mark.heavy
@pytest.mark.parametrize("step", [5, 40, 120])
def test_an_interrupted_shutdown_can_be_finished(check, step):
    llm = LLM(tiny_checkpoint("llama"))
    assert interrupt_at(step, llm.shutdown)
    with contextlib.suppress(ClosedError):
        check(llm)
    llm.shutdown()
    await_end(workers_of(llm))


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_an_interrupted_start_leaves_no_worker(check):
    before, began = set(psutil.Process().children(True)), time.monotonic()
    LLM(tiny_checkpoint("llama")).shutdown()
    seconds, landed = time.monotonic() - began, []
    for share in (0.001, 0.01, 0.2, 0.5, 0.8):
        try:
            with alarm(share * seconds, signal.default_int_handler):
                llm = LLM(tiny_checkpoint("llama"))
            llm.shutdown()
        except KeyboardInterrupt:
            landed.append(share)
        await_end(set(psutil.Process().children(True)) - before, 30)
    assert landed
    with LLM(tiny_checkpoint("llama")) as llm:
        check(llm)


@pytest.mark.heavy
@pytest.mark.parametrize("part", ["Scheduler", "ServedWeights"])
def test_nor_does_one_that_is_interrupted_once_the_weights_are_loaded(part, monkeypatch):
    workers = set()

    def interrupt(*_):
        workers.update(set(psutil.Process().children(True)) - before)
        raise KeyboardInterrupt

    before = set(psutil.Process().children(True))
    monkeypatch.setattr(engine, part, interrupt)
    with pytest.raises(KeyboardInterrupt):
        LLM(tiny_checkpoint("llama"))
    assert workers
    await_end(workers, 30)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_workers_that_start_while_the_model_is_read_end_if_that_fails(error, monkeypatch):
    may_start, workers = threading.Event(), []

    def start(options):
        assert error is ValueError or may_start.wait(60)  # Ctrl-C doesn't wait for them
        group = start_early(options)
        workers.append(psutil.Process(group.workers[0].metadata.pid))
        return group

    monkeypatch.setattr(process, "start_early", start)
    monkeypatch.setattr("rankwise.serve._frontend.service.find_model", mock.Mock(side_effect=error))
    with pytest.raises(error):
        LLM("model", device="cpu")
    may_start.set()
    await_end(eventually(lambda: workers, 60))


def test_a_servers_engine_process_ends_if_ctrl_c_comes_while_it_starts(monkeypatch):
    may_start, groups = threading.Event(), []  # kept, so that no finaliser ends the process

    def start(*args, **kwargs):
        assert may_start.wait(60)
        groups.append(WorkerGroup(*args, **kwargs))
        return groups[0]

    launcher = process.EngineLauncher(EngineOptions(), in_process=False)
    monkeypatch.setattr(process, "WorkerGroup", start)
    with pytest.raises(KeyboardInterrupt), launcher:
        raise KeyboardInterrupt
    may_start.set()
    await_end([eventually(lambda: groups, 60)[0].workers[0].metadata.pid])
