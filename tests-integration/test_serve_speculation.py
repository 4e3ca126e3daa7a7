"""Speculation as a client of the server sees it."""

import os
import signal

import pytest

from testkit.models import SMOL, tiny_checkpoint
from testkit.processes import run
from testkit.servers import RANKWISE, serving

OFF = ("-sc.method", "none")
TEXT = (
    "The ferry leaves the north pier at seven, and reaches the island by half past eight. "
    "Bicycles travel free, but cars must be booked a day ahead. In fog, it does not sail."
)


def tokens_of(chunks):
    """However the stream groups them into chunks."""
    found = (chunk.choices[0].logprobs for chunk in chunks)
    return (pair for each in found for pair in zip(each.tokens, each.token_logprobs, strict=True))


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_a_stream_keeps_its_bits_when_the_rank_that_drafts_is_killed(method):
    model = tiny_checkpoint("mistral", max_position_embeddings=100_000)

    def stream(server):
        options = {"seed": 3, "logprobs": 0, "logit_bias": {97: 12, 98: 13}, "max_tokens": 3000}
        return tokens_of(server.complete("abba", stream=True, frequency_penalty=0.001, **options))

    with serving(model, *OFF) as server:
        expected = list(stream(server))
    draft = ("-sc.model", model) if method == "draft_model" else ()
    with serving(model, "-pp", 2, "-sc.method", method, "-sc.adaptive", "false", *draft) as server:
        tokens = stream(server)
        received = [next(tokens) for _ in range(50)]
        os.kill(server.workers()[1].pid, signal.SIGKILL)
        assert received + list(tokens) == expected
        assert server.metric("worker_restarts_total") == 1
        before = server.metric("spec_decode_num_accepted_tokens_total")
        assert list(stream(server)) == expected
        assert server.metric("spec_decode_num_accepted_tokens_total") > before + 1000


@pytest.mark.heavy
def test_a_real_model_quotes_in_few_steps_and_gives_the_same_answers():
    schema = {"type": "object", "properties": {"quote": {"type": "string"}}, "required": ["quote"]}
    form = {"type": "json_schema", "json_schema": {"name": "quote", "schema": schema}}
    requests = [{}, {"stop": ["cars must"]}, {"response_format": form}, {"temperature": 0.8}]

    def answers(server):
        common = {"temperature": 0, "seed": 1, "logprobs": True, "max_tokens": 48}
        found = [server.chat(f"Repeat this text: {TEXT}", **common | own) for own in requests]
        return [(each.choices, each.usage.completion_tokens) for each in found]

    with serving(SMOL, "-q", "q8_0", *OFF) as server:
        expected = answers(server)
        assert "spec_decode" not in server.get("/metrics").text
    # With fewer bits than the model, or the draft would never be wrong.
    draft = "-sc.model", SMOL, "-sc.quantization", "q4_0", "-tp", 2
    for flags in [("-sc.method", "ngram"), draft]:
        with serving(SMOL, "-q", "q8_0", "-sc.adaptive", "false", *flags) as server:
            assert answers(server) == expected
            drafts, drafted, accepted, by_position = (
                server.metric(f"spec_decode_num_{name}_total")
                for name in ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
            )
            assert drafted > accepted == by_position > drafts > 0


def test_a_draft_model_that_is_missing_is_named_before_anything_loads(tmp_path):
    flags = ("-sc.model", tmp_path / "small")
    result = run([RANKWISE, "generate", tiny_checkpoint("llama"), "a", *flags])
    assert result.returncode == 1
    assert "the draft model in --speculative-config" in result.stderr
    assert "Loading weights" not in result.stderr
