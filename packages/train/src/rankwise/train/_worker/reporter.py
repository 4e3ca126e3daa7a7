"""A rank's reports, in order: each checkpoint is uploaded, and then the driver hears of it."""

import collections
import contextlib
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from rankwise.comm._serial import SerialThread
from rankwise.train._errors import StorageError
from rankwise.train._protocol import Reported, Seat, Shard, Task
from rankwise.train._storage.catalogue import RUN
from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._storage.manifest import MANIFEST, UNFINISHED

# Each takes a copy's room on the local disk.
_MOST_BACKGROUND_UPLOADS = 2


class Reporter:
    def __init__(self, task: Task, seat: Seat, post: Callable[[Reported], None]) -> None:
        self._run, self._attempt, self._post = task.run, seat.attempt, post
        self.round = task.first_round
        self._lock = threading.Lock()
        self._background: SerialThread | None = None
        self._under_way: collections.deque[Future[None]] = collections.deque()
        self._room = threading.Semaphore(_MOST_BACKGROUND_UPLOADS)

    def report_metrics(self, metrics: dict[str, Any]) -> None:
        with self._lock:
            self._settle(wait=False)
            if self._under_way:
                self._in_background(self._post, Reported(metrics, None))
            else:
                self._post(Reported(metrics, None))
            self.round += 1

    def report_checkpoint(
        self,
        metrics: dict[str, Any],
        checkpoint: Checkpoint,
        name: str,
        sharded: bool | None,
        in_background: bool,
    ) -> None:
        with self._lock, contextlib.ExitStack() as held:
            self._settle(wait=not in_background)
            if in_background:
                held.enter_context(self._room)
                copy = held.enter_context(tempfile.TemporaryDirectory(prefix="rankwise-upload-"))
                source = checkpoint.to_directory(copy)
            else:
                source = held.enter_context(checkpoint.as_directory())
            files = _files_of(source)
            shard = Shard(f"{name}_{self.round:06d}_{self._attempt}", files, sharded)
            arguments = (Path(source), Reported(metrics, shard), held.pop_all())
            if in_background:
                self._in_background(self._upload, *arguments)
            else:
                self._upload(*arguments)
            self.round += 1

    def _upload(self, source: Path, report: Reported, held: contextlib.ExitStack) -> None:
        assert report.shard is not None
        folder = self._run / report.shard.folder
        with held:
            if not (self._run / RUN).exists():
                raise StorageError(
                    f"this worker can't see {self._run}; on several machines, storage_path must "
                    "be a shared folder or a URL"
                )
            (folder / UNFINISHED).write(b"")
            for name in report.shard.files:
                (folder / name).upload(source / name)
        self._post(report)

    def _in_background(self, function: Callable[..., None], *args: Any) -> None:
        earlier = self._under_way[-1] if self._under_way else None

        def run() -> None:
            if earlier is not None:
                earlier.result()  # after a lost report, the driver would count the rounds wrong
            function(*args)

        self._background = self._background or SerialThread("rankwise-upload")
        self._under_way.append(self._background.submit(run))

    def _settle(self, wait: bool) -> None:
        """Raises a failed upload's error, now and at every later report."""
        while self._under_way and (wait or self._under_way[0].done()):
            self._under_way[0].result()
            self._under_way.popleft()

    def finish(self) -> None:
        try:
            self._settle(wait=True)
        finally:
            if self._background is not None:
                self._background.stop()


def _files_of(source: str) -> dict[str, int]:
    if not Path(source).is_dir():
        raise NotADirectoryError(f"a checkpoint is a folder, and {source} is a file")
    # The folder may be an earlier checkpoint, whose manifest must not publish this one.
    files = Checkpoint.from_directory(source)._location.files()
    return {name: size for name, size in files.items() if name not in (MANIFEST, UNFINISHED)}
