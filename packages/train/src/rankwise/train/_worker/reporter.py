"""Sends a rank's reports to the driver in order, each after its checkpoint is uploaded."""

import collections
import contextlib
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from rankwise.comm.runtime.threads import SerialExecutor, wait_for_futures
from rankwise.train._errors import StorageError, only_warning
from rankwise.train._storage.adoption import adopt
from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._storage.manifest import RUN_FILE, KeptMark
from rankwise.train._storage.transfer import FolderContents, contents_of, saving_to, upload
from rankwise.train._worker.backpressure import Backpressure
from rankwise.train._worker.protocol import CheckpointShard, Reported, TrainTask

# Each one keeps a copy of its checkpoint on the local disk.
_MOST_BACKGROUND_UPLOADS = 2


class Delivery(NamedTuple):
    """How a checkpoint gets into the run's folder."""

    in_background: bool
    # The user's own upload, which is given the folder's name and returns where it wrote.
    upload: Callable[[Checkpoint, str], Checkpoint] | None
    deletes_source: bool


class Reporter:
    def __init__(self, task: TrainTask, attempt: str, post: Callable[[Reported], None]) -> None:
        self._run, self._attempt, self._post = task.run, attempt, post
        self._resumed_from = task.checkpoint
        self._adopted: set[str] = set()  # the folders that the user's code wrote in place
        self.backpressure = Backpressure(task.most_checkpoints_ahead)
        self.round = task.first_round
        self._lock = threading.Lock()
        self._background: SerialExecutor | None = None
        self._under_way: collections.deque[Future[None]] = collections.deque()
        self._room = threading.Semaphore(_MOST_BACKGROUND_UPLOADS)
        self._unsaved: tuple[Checkpoint, Reported] | None = None

    def report_metrics(self, metrics: dict[str, Any]) -> None:
        with self._lock:
            self._reap_uploads(wait=False)
            self._give_up_unsaved()
            self._post_in_order(Reported(metrics, None))

    def report_checkpoint(
        self,
        metrics: dict[str, Any],
        checkpoint: Checkpoint,
        name: str,
        sharded: bool | None,
        delivery: Delivery,
        kept: KeptMark | None,
    ) -> None:
        with self._lock:
            self._reap_uploads(wait=not delivery.in_background)
            if self._is_retry(metrics, checkpoint):
                self._unsaved = None
            else:
                self._give_up_unsaved()
                self.backpressure.add_checkpoint()
            folder = f"{name}_{self.round:06d}_{self._attempt}"
            shard = CheckpointShard(folder, {}, sharded, kept=kept)
            try:
                if delivery.upload is None:
                    self._save(metrics, checkpoint, shard, delivery.in_background)
                    self._delete_source(checkpoint, delivery)
                elif delivery.in_background:
                    with contextlib.ExitStack() as held:
                        held.enter_context(self._room)
                        arguments = (Reported(metrics, shard), checkpoint, delivery)
                        self._in_background(self._delegate, *arguments, held=held.pop_all())
                else:
                    self._delegate(Reported(metrics, shard), checkpoint, delivery)
            except Exception:
                self._unsaved = checkpoint, Reported(metrics, shard._replace(has_failed=True))
                raise
            self.round += 1

    def _is_retry(self, metrics: dict[str, Any], checkpoint: Checkpoint) -> bool:
        if self._unsaved is None or not metrics:
            return False
        source, report = self._unsaved
        return source == checkpoint and pickle.dumps(report.metrics) == pickle.dumps(metrics)

    def _give_up_unsaved(self) -> None:
        """The function caught a failed save and went on. That call still counts as a round, or this
        rank's later files would be published beside the other ranks' earlier ones."""
        if self._unsaved is not None:
            (_, report), self._unsaved = self._unsaved, None
            self._post_in_order(report)

    def _post_in_order(self, report: Reported) -> None:
        if self._under_way:
            self._in_background(self._post, report)
        else:
            self._post(report)
        self.round += 1

    def _save(
        self,
        metrics: dict[str, Any],
        checkpoint: Checkpoint,
        shard: CheckpointShard,
        in_background: bool,
    ) -> None:
        with contextlib.ExitStack() as held:
            source = Checkpoint.from_directory(held.enter_context(checkpoint.as_directory()))
            contents = contents_of(source.path)
            if in_background:
                held.enter_context(self._room)
                source = Checkpoint.from_directory(held.enter_context(source._local_copy()))
                contents = contents_of(source.path)
            report = Reported(metrics, shard._replace(files=contents.files, modes=contents.modes))
            if in_background:
                self._in_background(self._upload, source, contents, report, held=held.pop_all())
            else:
                self._upload(source, contents, report)

    def _upload(self, source: Checkpoint, contents: FolderContents, report: Reported) -> None:
        assert report.shard is not None
        folder = self._run / report.shard.folder
        with saving_to(folder):
            self._check_run_is_visible()
            upload(source._location, contents, folder)
        self._post(report)

    def _delegate(self, report: Reported, source: Checkpoint, delivery: Delivery) -> None:
        assert report.shard is not None
        assert delivery.upload is not None
        suggested = report.shard.folder
        with saving_to(self._run / suggested):
            self._check_run_is_visible()
        name = adopt(self._run, delivery.upload(source, suggested), suggested, self._adopted)
        self._adopted.add(name)
        self._delete_source(source, delivery)
        self._post(report._replace(shard=report.shard._replace(folder=name, in_place=True)))

    def _check_run_is_visible(self) -> None:
        if not (self._run / RUN_FILE).exists():
            raise StorageError(
                f"this worker can't see {self._run}; on several machines, storage_path must "
                "be a shared folder or a URL"
            )

    def _delete_source(self, source: Checkpoint, delivery: Delivery) -> None:
        """Only a local folder that overlaps neither the run nor the checkpoint resumed from."""
        if not (delivery.deletes_source and source._location.is_local):
            return
        with only_warning(f"delete {source.path}"):
            path = Path("/", source.path).resolve()
            kept = [Path("/", k.path).resolve() for k in (self._run, self._resumed_from) if k]
            if not any(path.is_relative_to(each) or each.is_relative_to(path) for each in kept):
                source._location.delete_folder()

    def _in_background(
        self, function: Callable[..., None], *args: Any, held: contextlib.ExitStack | None = None
    ) -> None:
        earlier = self._under_way[-1] if self._under_way else None

        def run() -> None:
            with held or contextlib.nullcontext():
                if earlier is not None:
                    earlier.result()  # after a lost report, the driver would count the rounds wrong
                function(*args)

        self._background = self._background or SerialExecutor("rankwise-upload")
        self._under_way.append(self._background.submit(run))

    def _reap_uploads(self, wait: bool) -> None:
        """Raises a failed upload's error, now and at every later report."""
        while self._under_way and (wait or self._under_way[0].done()):
            self._under_way[0].result()
            self._under_way.popleft()

    def check_uploads(self) -> None:
        """Raises a failed upload's error, since its report will never reach the driver."""
        for upload_ in list(self._under_way):
            if upload_.done():
                upload_.result()

    def await_uploads(self, seconds: float) -> bool:
        """Whether all reports so far have been sent, or are within `seconds`."""
        are_done = wait_for_futures(list(self._under_way), seconds)
        self.check_uploads()
        return are_done

    def finish(self) -> None:
        try:
            self._give_up_unsaved()
            self._reap_uploads(wait=True)
        finally:
            if self._background is not None:
                self._background.stop()
