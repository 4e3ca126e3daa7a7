"""Adding up the statistics of several engines."""

import itertools
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from rankwise.serve._engine.protocol import DraftStats, Stats

_SUMMED = (
    *("running", "waiting", "preemptions", "prefix_queries", "prefix_hits"),
    *("restarts", "step_tokens"),
)


def total_stats(engines: Sequence[Stats]) -> Stats:
    """What can't be added, such as the version, is the last one's."""
    drafts = [each.drafts for each in engines]
    return replace(
        engines[-1],
        **{name: sum(getattr(each, name) for each in engines) for name in _SUMMED},
        cache_usage=sum(each.cache_usage for each in engines),
        steps=_by_index(each.steps for each in engines),
        drafts=DraftStats(
            sum(each.drafts for each in drafts),
            sum(each.tokens for each in drafts),
            _by_index(each.accepted for each in drafts),
        ),
    )


def without_sequences(stats: Stats) -> Stats:
    return replace(stats, running=0, waiting=0, cache_usage=0.0)


def _by_index(counts: Iterable[list[int]]) -> list[int]:
    return list(map(sum, itertools.zip_longest(*counts, fillvalue=0)))
