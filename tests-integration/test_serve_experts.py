"""A published mixture of experts, served on four ranks to OpenAI's client."""

import pytest
import transformers

from testkit.models import reference_continuations
from testkit.servers import serving

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string."]


@pytest.mark.heavy
def test_granite_with_expert_parallelism_answers_as_transformers_does_in_float32():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    options = {"temperature": 0, "max_tokens": 32, "extra_body": {"return_token_ids": True}}
    with serving(GRANITE, "-tp", 2, "-pp", 2, "--enable-expert-parallel") as server:
        answers = [server.chat(question, **options) for question in QUESTIONS]
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert [answer.prompt_token_ids for answer in answers] == prompts
    expected = reference_continuations(GRANITE, prompts, 32)
    assert [answer.choices[0].token_ids for answer in answers] == expected
