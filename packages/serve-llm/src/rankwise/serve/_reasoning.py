"""How reasoning models mark their thinking, and whether a prompt leaves the model thinking."""

from typing import Literal

OPEN, CLOSE = "<think>", "</think>"

# Where a model stands as its answer begins. It is "possible" if the answer may open with the tag.
Thinking = Literal["possible", "open", "over"]

# After a chat prompt that ends in neither tag. R1 sometimes leaves out the opening one.
REASONING_PARSERS: dict[str, Thinking] = {"deepseek_r1": "open", "qwen3": "possible"}


def thinking_after(prompt: str, otherwise: Thinking) -> Thinking:
    """Only the prompt's end counts, since a message may speak of the tags."""
    prompt = prompt.rstrip()
    return "open" if prompt.endswith(OPEN) else "over" if prompt.endswith(CLOSE) else otherwise


def thinking_within(unfinished_answer: str) -> Thinking:
    return "open" if unfinished_answer.rfind(OPEN) > unfinished_answer.rfind(CLOSE) else "over"


def tag_start_at_end(text: str, tag: str) -> int:
    """How many of the last characters may turn out to begin `tag`."""
    start = text.rfind(tag[0], -len(tag) + 1)
    return len(text) - start if start >= 0 and tag.startswith(text[start:]) else 0
