"""The logprobs of a greedy continuation, from a server and from transformers."""

from testkit import models


def streamed(client, model_name, prompt, count, temperature=0, **sampling):
    for chunk in client.completions.create(
        model=model_name,
        prompt=prompt,
        max_tokens=count,
        temperature=temperature,
        logprobs=0,
        stream=True,
        extra_body={"ignore_eos": True},
        **sampling,
    ):
        yield from chunk.choices[0].logprobs.token_logprobs


def reference(model, prompt, count):
    tokens = prompt + models.reference_continuation(model, prompt, count)
    return models.reference_logits(model, tokens)[len(prompt) - 1 : -1].log_softmax(1).amax(1)
