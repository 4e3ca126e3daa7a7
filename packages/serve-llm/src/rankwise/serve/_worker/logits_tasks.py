"""Which rows of a step need logits, and what is to be done with each."""

from collections.abc import Iterable, Iterator, Sequence

from rankwise.serve._step import Chunk, LogitsConstraints, Sample
from rankwise.serve._worker.sampling import LogitsTask, SampleTask, ScoreTask


def logits_tasks(chunks: Sequence[Chunk]) -> Iterator[tuple[int, LogitsTask]]:
    first = 0
    for chunk in chunks:
        if chunk.scoring:
            for row, token in enumerate(chunk.scoring.tokens, first):
                yield row, ScoreTask(token, chunk.scoring.top_logprobs)
        first += len(chunk.tokens)
        if chunk.sampling:
            yield from enumerate(_sample_tasks(chunk), first - 1 - chunk.drafted)


def _sample_tasks(chunk: Chunk) -> Iterator[SampleTask]:
    """Each guess's row gets the task that it would have in a step of its own."""
    assert chunk.sampling is not None
    position, draft = chunk.end - chunk.drafted, chunk.draft
    yield SampleTask(chunk.sampling, chunk.constraints, position)
    for index, guess in enumerate(draft):
        constraints = constraints_after(chunk.constraints, draft[: index + 1])
        if chunk.draft_limits:
            constraints = constraints or LogitsConstraints()
            constraints.banned, constraints.allowed = chunk.draft_limits[index]
        yield SampleTask(chunk.sampling, constraints, position + index + 1, guess)


def constraints_after(
    constraints: LogitsConstraints | None, tokens: list[int]
) -> LogitsConstraints | None:
    """With the penalties counting `tokens` too. A list is empty only if its penalty is off."""
    if constraints is None:
        return None
    repeated, generated = constraints.repeated, constraints.generated
    return LogitsConstraints(
        repeated and repeated + tokens,
        generated and generated + tokens,
        constraints.banned,
        constraints.allowed,
    )


def samples_by_chunk(chunks: Iterable[Chunk], samples: list[Sample]) -> Iterator[list[Sample]]:
    """Each chunk's sampled rows, without its scored ones."""
    end = 0
    for chunk in chunks:
        start = end + (len(chunk.scoring.tokens) if chunk.scoring else 0)
        end = start + (1 + chunk.drafted if chunk.sampling else 0)
        yield samples[start:end]
