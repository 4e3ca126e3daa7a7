"""With this folder on PYTHONPATH, a request's seed can break the engine or a worker.

No real request is known to, and these stand for the bugs that nobody has found yet.
"""

import importlib.abc
import importlib.machinery
import os
import signal
import sys

SAMPLER, STEP, DEATH, CHUNK, ADVANCE, ADMISSION, SUBMISSION, FIRST_STAGE = range(9001, 9009)
KILL, ENGINE_DEATH = 9009, 9010  # the first as by the kernel, when memory runs out
BROKEN_IF_EXISTS = "RANKWISE_TEST_BROKEN_IF_EXISTS"  # a path; from then on every step raises


class Panic(BaseException):
    """As Rust libraries raise."""


def _before(owner, name, check):
    original = getattr(owner, name)

    def checked(*arguments):
        check(*arguments)
        return original(*arguments)

    setattr(owner, name, checked)


def _raise_for(seed, samplings, kind=RuntimeError):
    if any(sampling and sampling.seed == seed for sampling in samplings):
        raise kind(f"planted {seed} {chr(0xD800)}")


def _check_step(_, step, rows):
    samplings = [chunk.sampling for chunk in step.chunks if chunk.sampling]
    if os.path.exists(os.environ.get(BROKEN_IF_EXISTS, "")):
        raise RuntimeError("planted for all")
    if any(sampling.seed == DEATH for sampling in samplings):
        os._exit(3)
    if any(sampling.seed == KILL for sampling in samplings):
        os.kill(os.getpid(), signal.SIGKILL)
    _raise_for(STEP, samplings)


def _check_submission(_, step):
    samplings = [chunk.sampling for chunk in step.chunks if chunk.sampling]
    if any(sampling.seed == ENGINE_DEATH for sampling in samplings):
        os._exit(3)
    _raise_for(SUBMISSION, samplings)


def _check_first_stage(_, step, rows):
    if rows is None:
        _raise_for(FIRST_STAGE, [chunk.sampling for chunk in step.chunks])


_PLANTS = {
    "_worker.sampling": lambda m: _before(m, "sample", lambda _, d, *__: _raise_for(SAMPLER, [d])),
    "_worker.worker": lambda m: (
        _before(m.Worker, "_sample", _check_step),
        _before(m.Worker, "compute", _check_first_stage),
    ),
    "_engine.sequence": lambda m: (
        _before(
            m.Sequence, "_constraints", lambda s: _raise_for(CHUNK, [s.request.sampling], Panic)
        ),
        _before(
            m.Sequence, "advance", lambda s, _: _raise_for(ADVANCE, [s.request.sampling], Panic)
        ),
    ),
    "_engine.scheduler": lambda m: _before(
        m.Scheduler, "_admit", lambda _, s: _raise_for(ADMISSION, [s.request.sampling])
    ),
    "_engine.executor": lambda m: _before(m.Executor, "submit", _check_submission),
}


class _Planter(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if (plant := _PLANTS.get(name.removeprefix("rankwise.serve."))) is None:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), plant(module))
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Planter())
