"""Publishes each complete round: logs its metrics, commits its checkpoint and shows progress."""

import collections
import time
from collections.abc import Sequence
from typing import Any

from rankwise.comm.runtime.failures import name_ranks
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._controller.progress import Progress
from rankwise.train._controller.rounds import Round, shard_ranks, why_unpublishable
from rankwise.train._controller.run_folder import RunFolder
from rankwise.train._errors import logger
from rankwise.train._storage import transfer
from rankwise.train._storage.checkpoint import METADATA, Checkpoint, checkpoint_at
from rankwise.train._storage.manifest import UNFINISHED, Manifest


class Publisher:
    """Lives for one attempt."""

    def __init__(self, run: RunFolder, progress: Progress, workers: Sequence[WorkerHandle]) -> None:
        self._run, self._progress = run, progress
        resumed = run.published[-1].manifest if run.published else None
        self._shard_ranks: set[int] | None = None
        if resumed and resumed.world_size == len(workers):
            self._shard_ranks = set(resumed.shard_ranks)
        self.checkpointed_round = -1

    def publish(self, round_: Round) -> tuple[list[dict[str, Any]], Checkpoint | None]:
        """Returns the metrics by rank, and the checkpoint."""
        metrics = [report.metrics if report else {} for report in round_.reports]
        if round_.reports[0] is not None:
            self._run.logs.add(round_.number, metrics[0])
            self._progress.update(metrics[0], round=round_.number)
        checkpoint = self._publish_checkpoint(round_, metrics[0]) if round_.shards else None
        return metrics, checkpoint

    def _publish_checkpoint(self, round_: Round, metrics: dict[str, object]) -> Checkpoint | None:
        shards = round_.shards
        folder = self._run.location / next(iter(shards.values())).folder
        is_in_place = any(shard.in_place for shard in shards.values())
        if is_in_place and any(each.folder.name == folder.name for each in self._run.published):
            logger.warning("%s is a checkpoint already, and is not published again", folder)
            return None
        if failed := [rank for rank, shard in shards.items() if shard.has_failed]:
            logger.warning("%s is dropped, as %s could not save", folder, name_ranks(failed))
            self._run.discard(folder)
            return None
        sizes = collections.defaultdict(list)
        for shard in shards.values():
            for name in shard.files.keys() - {METADATA}:  # users may edit it after publishing
                sizes[name].append(shard.files[name])
        with transfer.saving_to(folder):
            found = folder.files()
        problems = (
            f"{name} did not arrive whole" for name in sizes if found.get(name) not in sizes[name]
        )
        if problem := why_unpublishable(round_, self._shard_ranks) or next(problems, None):
            logger.warning("%s is kept, but not published as a checkpoint: %s", folder, problem)
            for shard in shards.values():
                self._run.keep(self._run.location / shard.folder)
            return None
        shared = sorted(name for name in sizes if len(sizes[name]) > 1)
        if shared and self.checkpointed_round < 0:
            logger.warning(
                "several ranks saved %s, and one copy is kept; save it on rank 0 alone, or put "
                "the rank in its name",
                shared[0],
            )
        names = found.keys() - {METADATA, UNFINISHED} if is_in_place else sizes
        files = {name: found[name] for name in sorted(names)}
        self._shard_ranks, size = shard_ranks(shards), len(round_.reports)
        modes = dict(sorted(item for shard in shards.values() for item in shard.modes.items()))
        modes.pop(METADATA, None)
        kept = next(iter(shards.values())).kept
        manifest = Manifest(
            round_.number, time.time(), size, metrics, files, sorted(self._shard_ranks), modes, kept
        )
        self._run.publish(folder, manifest)
        self.checkpointed_round = round_.number
        self._progress.update(checkpoint=folder.name)
        return checkpoint_at(folder)
