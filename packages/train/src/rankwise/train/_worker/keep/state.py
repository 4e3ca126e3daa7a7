"""`train.keep`, and the object that it returns."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from rankwise.train._errors import logger
from rankwise.train._storage.manifest import Damaged, KeptMark, parse_manifest
from rankwise.train._worker import protocol, session
from rankwise.train._worker.keep import plan
from rankwise.train._worker.keep.capture import Stateful
from rankwise.train._worker.keep.commit import Committer
from rankwise.train._worker.keep.digests import Fingerprint, parameters_of
from rankwise.train._worker.keep.frozen import FrozenParameters
from rankwise.train._worker.keep.group import KeepGroup
from rankwise.train._worker.keep.memory import Holdings, memory
from rankwise.train._worker.keep.module_cache import ModuleCache
from rankwise.train._worker.keep.randomness import GENERATORS, GlobalGenerators
from rankwise.train._worker.keep.restore import restore


class KeptState:
    """What `train.keep` returns."""

    def __init__(
        self, running: session.Session, group: KeepGroup, objects: dict[str, Stateful]
    ) -> None:
        self._running, self._group, self._objects = running, group, objects
        self._kept = {**objects, GENERATORS: GlobalGenerators()}
        self._cache = ModuleCache(self._kept)
        parameters = [parameters_of(each) for each in objects.values()]
        self._fingerprint = Fingerprint(objects, parameters)
        self._frozen = FrozenParameters({each for own in parameters for each in own})
        self._step = 0
        self._baseline = 0  # the fingerprint when `step` last changed
        self._was_restored = self._has_committed = self._has_outrun_stop = False
        self._doubt: str | None = None  # a warning, unless `step` is set before the first commit

    def _begin(self, commit: plan.CommitInfo | None) -> None:
        running, group = self._running, self._group
        nodes = group.gather(running.assignment.metadata.node_id)
        attempt = running.assignment.attempt
        self._committer = Committer(group, attempt, nodes, commit and commit.id, self._frozen)
        if commit is None:
            memory.reopen(None, Holdings())
            self._baseline = self._fingerprint.take()
            self._step = group.gather(self._step_of_checkpoint() if group.rank == 0 else 0)[0]
            return
        restore(group, nodes, self._kept)
        self._was_restored = True
        self._store(commit.step)  # so that the new ranks' shards have their backups again

    def _step_of_checkpoint(self) -> int:
        """The commits that the run's last checkpoint covers, if the objects have loaded it."""
        task = self._running.task
        if task.checkpoint is None or task.first_round == 0:  # then it is another run's
            return 0
        try:
            mark = parse_manifest(task.checkpoint._location).kept
        except (Damaged, FileNotFoundError):
            mark = None
        if mark is not None and mark.fingerprint == self._baseline:
            return mark.step
        self._doubt = (
            f"the run resumed from {task.checkpoint.path}, but state.step began at 0, as the kept "
            "objects did not hold a checkpoint's weights; load them before train.keep, or set "
            "state.step"
        )
        return 0

    @property
    def step(self) -> int:
        """How many commits the kept objects hold. Set it after loading other state into them."""
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step, self._doubt = operator.index(step), None
        self._baseline = self._fingerprint.take()

    def commit(self) -> None:
        """Marks the end of a step. Every rank calls it, and it waits for all."""
        self._running.raise_if_stopped()
        if self._doubt:
            logger.warning("%s", self._doubt)
            self._doubt = None
        self._store(self._step + 1)

    def _store(self, step: int) -> None:
        state = self._cache.capture()
        fingerprint = self._fingerprint.take()
        self._committer.commit(state, step, self._running.reporter.round)
        if not self._has_committed:
            self._running.post(protocol.Committed())
        self._step, self._baseline, self._has_committed = step, fingerprint, True

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint: `step`, and each object's state dict by its name."""
        states = {name: each.state_dict() for name, each in self._objects.items()}
        return {"step": self._mark().step, "objects": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["objects"].keys() != self._objects.keys():
            raise ValueError(f"the state has {[*state['objects']]}, not {[*self._objects]}")
        for name, each in self._objects.items():
            each.load_state_dict(state["objects"][name])
        self.step = state["step"]

    def _mark(self) -> KeptMark:
        """A step counts once its update is made, so a loop may save before it commits."""
        fingerprint = self._fingerprint.take()
        return KeptMark(self._step + (fingerprint != self._baseline), fingerprint)


class KeepSetup(NamedTuple):
    """What the driver tells `keep`, for one attempt."""

    commit: plan.CommitInfo | None  # to begin from
    rank_0_ip: str
    timeout: float


_setup: KeepSetup | None = None
_state: KeptState | None = None


def call_with_keep(setup: KeepSetup, function: Callable[[], Any]) -> Any:
    """Afterwards only the copies stay, and not the user's objects with their device memory."""
    global _setup, _state
    _setup, has_failed = setup, True
    try:
        value, has_failed = function(), False
        return value
    finally:
        state, _setup, _state = _state, None, None
        if state is not None:
            state._group.close(has_failed)


def keep(**objects: Stateful) -> KeptState:
    """Keeps these objects' state in the workers' memory, as of each `commit()`.

    After a failure it loads the last commit into them. Every rank calls it once, with anything
    that has `state_dict` and `load_state_dict`. The global random generators are kept too.
    """
    global _state
    running = session.current()
    if not objects:
        raise TypeError("name what to keep, as in train.keep(model=model, optimizer=optimizer)")
    for name, each in objects.items():
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"{name} can't be kept, as a {type(each).__name__} lacks state_dict or "
                "load_state_dict; put it in an object that has both"
            )
    if _state is not None:
        raise RuntimeError("train.keep was called before; call it once, with all that is kept")
    if _setup is None:
        raise RuntimeError("train.keep needs a trainer, since a BackendExecutor never recovers")
    _state = KeptState(running, KeepGroup(running, _setup.rank_0_ip, _setup.timeout), objects)
    _state._begin(_setup.commit)
    return _state


def was_restored() -> bool:
    return _state is not None and _state._was_restored


@contextlib.contextmanager
def reporting(running: session.Session) -> Iterator[KeptMark | None]:
    """Around a report. One that follows a commit, with no update in between, is of that commit's
    step. That step is never run again, so even a function that was told to stop may report it."""
    state = _state
    if state is None:
        running.raise_if_stopped()
        yield None
        return
    mark = state._mark()
    is_committed = state._has_committed and mark.step == state.step
    if not is_committed or state._has_outrun_stop:
        running.raise_if_stopped()
    state._has_outrun_stop = running.is_stopped
    yield mark
    if is_committed:
        memory.count_rounds(running.reporter.round)
