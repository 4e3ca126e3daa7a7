"""Requests that use every sampling feature, to compare with and without speculation."""

from rankwise.serve import SamplingParams, StructuredOutputsParams
from testkit.models import END

# Over few tokens, a random model repeats itself, and so some guesses are right and some wrong.
LETTERS = b"abc"
PROMPT = list(b"abcabbacbcaacb" * 4)


def varied_params(length=60):
    def params(**given):
        biases = dict.fromkeys(LETTERS, 12.0) | given.pop("logit_bias", {})
        common = {"max_tokens": length, "seed": 3, "logprobs": 2, "logit_bias": biases}
        return SamplingParams(**common | given)

    return [
        params(temperature=0, prompt_logprobs=1),
        params(temperature=0.05, n=2),
        params(temperature=1.3, top_k=2),
        params(top_p=0.6, min_p=0.1),
        params(temperature=0, repetition_penalty=1.02, frequency_penalty=0.05, presence_penalty=1),
        params(stop=["abca", "ccc", "bbab"], min_tokens=9),
        params(logit_bias={END: 11.0}, min_tokens=length // 2),
        params(stop_token_ids=[ord("b")], min_tokens=12),
        params(bad_words=["aba", "cc"]),
        params(allowed_token_ids=list(b"ab")),
        params(structured_outputs=StructuredOutputsParams(regex="(abc|acb|aab){4,9}x")),
    ]


def answers(llm, params, prompt=PROMPT, **options):
    """All that a user sees of each request, for comparing bit for bit."""
    results = llm.generate([prompt] * len(params), params, use_tqdm=False, **options)
    return [(result.prompt_logprobs, result.outputs) for result in results]
