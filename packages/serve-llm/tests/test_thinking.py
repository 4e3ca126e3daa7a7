"""A grammar applies only after the thinking, however the tags are cut into tokens."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from rankwise.serve._api.answer_parser import ThinkingSplitter
from rankwise.serve._engine.thinking import TagTokens, ThinkingMatcher
from rankwise.serve._reasoning import thinking_after, thinking_within

PIECES = [*"<>/thinkab\n", "<th", "ink>", "</", "think", ">\n\n", ">a", "</think>b", "<a>", "END"]


class Vocabulary:
    bos_token_id = None

    def __init__(self, pieces):
        self.tokens = [piece.encode() for piece in pieces] + [b"\xff"]  # llguidance needs that one
        self.eos_token_id = pieces.index("END")
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text):
        data = text.encode() if isinstance(text, str) else text
        return [self.tokens.index(bytes([byte])) for byte in data if bytes([byte]) in self.tokens]


def make(pieces, regex, thinking, budget=None):
    tokenizer = LLTokenizer(TokenizerWrapper(Vocabulary(pieces)))
    answer = regex and LLMatcher(tokenizer, LLMatcher.grammar_from_regex(regex), log_level=0)
    return ThinkingMatcher(TagTokens(tokenizer), answer, thinking, budget)


def allowed(matcher, pieces):
    mask = matcher.compute_bitmask()
    return [x for i, x in enumerate(pieces) if mask is None or mask[i // 8] >> i % 8 & 1]


def say(matcher, pieces, wishes):
    """Takes each wish that is allowed, and then the last allowed piece until the end."""
    said = []
    for wish in [*wishes, *[None] * 30]:
        options = allowed(matcher, pieces)
        if (piece := wish if wish in options else options[-1]) == "END":
            return said
        matcher.consume_token(pieces.index(piece))
        assert not matcher.is_error(), matcher.get_error()
        said.append(piece)
    raise AssertionError(said)


@pytest.mark.parametrize("thinking", ["possible", "open"])
@pytest.mark.parametrize("regex", ["ab?", "<a>|<th"])
@given(
    st.lists(
        st.sampled_from([[x] for x in PIECES[:-1]] + 4 * [["<th", "ink>"], ["</", "think"]]),
        max_size=12,
    )
)
def test_the_answer_keeps_to_the_grammar_whatever_the_model_wishes(thinking, regex, wishes):
    said = say(make(PIECES, regex, thinking), PIECES, [x for group in wishes for x in group])
    splitter = ThinkingSplitter(thinking)
    _, answer = splitter.push("".join(said), True)
    assert splitter.thinking == "open" or re.fullmatch(regex, answer), said


def test_nothing_is_ruled_out_in_the_thinking_but_a_token_that_runs_into_the_answer():
    matcher = make(PIECES, "a", "open")
    assert set(PIECES) - set(allowed(matcher, PIECES)) == {"</think>b"}
    for piece in ("</", "think"):
        matcher.consume_token(PIECES.index(piece))
    assert set(PIECES) - set(allowed(matcher, PIECES)) == {"</think>b", ">a"}


@pytest.mark.parametrize("pieces", [PIECES, ["</think>", *PIECES]])
def test_a_budget_closes_the_thinking(pieces):
    said = say(make(pieces, None, "possible", budget=3), pieces, ["<th", "ink>", *"a" * 9])
    thought, answer = ThinkingSplitter("possible").push("".join(said), True)
    assert (thought, set(answer)) == ("aaa", {"a"})
    assert ("</think>" in said) == ("</think>" in pieces)


def test_only_the_end_of_a_prompt_says_whether_the_model_thinks():
    assert thinking_after("assistant\n<think>\n", "possible") == "open"
    assert thinking_after("<think>\n\n</think>\n\n", "open") == "over"
    assert thinking_after("user: use <think> tags\nassistant:", "possible") == "possible"
    assert [*map(thinking_within, ["<think>a", "<think>a</think>b", "b"])] == [
        "open",
        "over",
        "over",
    ]
