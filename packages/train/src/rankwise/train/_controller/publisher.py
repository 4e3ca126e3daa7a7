"""Making complete rounds known: in the logs, as checkpoints, on screen, and to callbacks."""

import collections
import time
from collections.abc import Sequence

from rankwise.train._config import UserCallback
from rankwise.train._errors import logger
from rankwise.train._executor.rounds import Round, flaw, holders
from rankwise.train._progress import Progress
from rankwise.train._storage.checkpoint import METADATA, Checkpoint, checkpoint_at
from rankwise.train._storage.manifest import UNFINISHED, Manifest
from rankwise.train._storage.run_folder import RunFolder


class Publisher:
    """For one attempt."""

    def __init__(
        self,
        run: RunFolder,
        progress: Progress,
        callbacks: Sequence[UserCallback],
        run_context: object,
        world_size: int,
    ) -> None:
        self._run, self._progress = run, progress
        self._callbacks, self._run_context = callbacks, run_context
        resumed = run.published[-1].manifest if run.published else None
        self._holders: set[int] | None = None
        if resumed and resumed.world_size == world_size:
            self._holders = set(resumed.shard_ranks)
        self.checkpointed_round = -1

    def publish(self, round_: Round) -> None:
        metrics = [report.metrics if report else {} for report in round_.reports]
        if round_.reports[0] is not None:
            self._run.log(round_.number, metrics[0])
            self._progress.update(metrics[0], round=round_.number)
        checkpoint = self._publish_checkpoint(round_, metrics[0]) if round_.shards else None
        for callback in self._callbacks:
            callback.after_report(self._run_context, metrics, checkpoint)

    def _publish_checkpoint(self, round_: Round, metrics: dict[str, object]) -> Checkpoint | None:
        shards = round_.shards
        folder = self._run.location / next(iter(shards.values())).folder
        sizes = collections.defaultdict(list)
        for shard in shards.values():
            for name in shard.files.keys() - {METADATA}:  # users may change that later
                sizes[name].append(shard.files[name])
        found = folder.files()
        problems = (
            f"{name} did not arrive whole" for name in sizes if found.get(name) not in sizes[name]
        )
        if problem := flaw(round_, self._holders) or next(problems, None):
            logger.warning("%s is kept, but not published as a checkpoint: %s", folder, problem)
            for shard in shards.values():
                (self._run.location / shard.folder / UNFINISHED).delete()
            return None
        shared = sorted(name for name in sizes if len(sizes[name]) > 1)
        if shared and self.checkpointed_round < 0:
            logger.warning(
                "several ranks saved %s, and one copy is kept; save it on rank 0 alone, or put "
                "the rank in its name",
                shared[0],
            )
        files = {name: found[name] for name in sorted(sizes)}
        self._holders, size = holders(shards), len(round_.reports)
        manifest = Manifest(round_.number, time.time(), size, metrics, files, sorted(self._holders))
        self._run.publish(folder, manifest)
        self.checkpointed_round = round_.number
        self._progress.update(checkpoint=folder.name)
        return checkpoint_at(folder)
