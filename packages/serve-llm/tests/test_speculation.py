"""Speculation on real workers: every bit is as without it."""

import functools

import pytest

from rankwise.serve import LLM, LoRARequest, SamplingParams
from testkit.adapters import tiny_adapter
from testkit.models import reference_continuation, tiny_checkpoint
from testkit.speculation import PROMPT, answers, varied_params

OFF = {"method": "none"}


def config_of(method, **more):
    """The draft model is the served Llama's twin in Q8_0, so it is often right there."""
    model = tiny_checkpoint("llama") if method == "draft_model" else None
    return {"method": method, "model": model, "adaptive": False} | more


def stats_of(llm):
    return llm._service.engine_client.stats


def assert_some_guesses_were_right_and_some_wrong(llm):
    drafts = stats_of(llm).drafts
    assert drafts.drafts > drafts.accepted[0] > drafts.accepted[2] > 0
    assert drafts.tokens > sum(drafts.accepted)


@functools.cache
def plain(family, **options):
    model = tiny_checkpoint(family)
    with LLM(model, speculative_config=OFF, enable_lora=family == "llama", **options) as llm:
        found = answers(llm, varied_params())
        if family == "llama":
            found += answers(llm, varied_params(), lora_request=adapter())
        assert stats_of(llm).drafts.accepted == []
    return found


@functools.cache
def adapter():
    return LoRARequest("tuned", 1, tiny_adapter(tiny_checkpoint("llama")))


@pytest.mark.parametrize(
    ("method", "tp", "pp", "cache"),
    [
        ("ngram", 1, 1, 800_000),
        ("draft_model", 1, 2, 800_000),
        pytest.param("ngram", 2, 2, 300_000, marks=pytest.mark.heavy),
        pytest.param("draft_model", 3, 1, 800_000, marks=pytest.mark.heavy),
    ],
)
def test_no_bit_changes_with_any_sampling_an_adapter_cached_prefixes_or_preemption(
    method, tp, pp, cache
):
    model, expected = tiny_checkpoint("llama"), plain("llama")
    with LLM(
        model,
        speculative_config=config_of(method),
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        enable_lora=True,
        max_model_len=128,
        kv_cache_memory_bytes=cache,
    ) as llm:
        found = answers(llm, varied_params())
        assert found + answers(llm, varied_params(), lora_request=adapter()) == expected
        assert_some_guesses_were_right_and_some_wrong(llm)
        assert stats_of(llm).preemptions > 0

        # The blocks that guesses filled are cached, and hold what the answer has.
        greedy = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
        tokens = llm.generate([PROMPT], greedy, use_tqdm=False)[0].outputs[0].token_ids
        assert tokens == reference_continuation(model, PROMPT, 60)
        (again,) = llm.generate([PROMPT + tokens[:41]], greedy, use_tqdm=False)
        assert (again.num_cached_tokens, again.outputs[0].token_ids[:19]) == (96, tokens[41:])


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {}),  # some layers slide
        ("mistral", {}),  # all do
        ("phi4", {}),  # LongRoPE switches in mid-answer
        ("granitemoe", {"quantization": "q4_0"}),
        ("gpt2", {"dtype": "bfloat16"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_bit_changes_in_other_kinds_of_model(family, options, method):
    expected = plain(family, **options)
    with LLM(tiny_checkpoint(family), speculative_config=config_of(method), **options) as llm:
        assert answers(llm, varied_params()) == expected
        assert_some_guesses_were_right_and_some_wrong(llm)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "draft", [{"vocab_size": 400}, {"vocab_size": 260}, {"max_position_embeddings": 80}], ids=str
)
def test_a_draft_model_may_have_another_vocabulary_size_or_a_shorter_context(draft):
    expected = plain("qwen3")
    config = config_of("draft_model", model=tiny_checkpoint("qwen2", **draft))
    with LLM(tiny_checkpoint("qwen3"), speculative_config=config) as llm:
        assert answers(llm, varied_params()) == expected
        assert_some_guesses_were_right_and_some_wrong(llm)

        # The request names a token that a smaller vocabulary lacks.
        last, before = llm._service.inputs.vocab_size - 1, stats_of(llm).drafts.tokens
        params = SamplingParams(logit_bias={last: 1}, repetition_penalty=1.1, ignore_eos=True)
        llm.generate([[last, *PROMPT]], params, use_tqdm=False)
        assert stats_of(llm).drafts.tokens > before
