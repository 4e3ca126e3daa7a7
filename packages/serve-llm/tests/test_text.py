"""What holds for text however it is cut into tokens."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.serve._api.answer_parser import ThinkingSplitter
from rankwise.serve._api.tool_parsers import (
    PARSERS,
    HermesParser,
    JsonParser,
    MistralParser,
    ParsedToolCall,
    PythonicParser,
)
from rankwise.serve._frontend.detokenizer import Detokenizer, StopFilter


def cut(text, points):
    edges = [0, *sorted(point % (len(text) + 1) for point in points), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]


cuts = st.lists(st.integers(0, 200), max_size=30)


@given(st.text("aé€😀 ", max_size=20), cuts, st.integers(0, 40))
def test_characters_come_out_whole(text, points, limit):
    pieces = [piece for piece in cut(text.encode(), points) if piece][:limit]

    def decode(tokens):
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    detokenizer = Detokenizer(decode, [])
    streamed = "".join(map(detokenizer.push, range(len(pieces)))) + detokenizer.finish()
    assert streamed == b"".join(pieces).decode(errors="ignore")


@given(st.text("abc", max_size=30), st.text("abc", min_size=1, max_size=4), cuts)
def test_nothing_of_a_stop_string_leaks(text, stop, points):
    pieces, stops, streamed = cut(text, points), StopFilter([stop]), ""
    for count, piece in enumerate(pieces, start=1):
        if stops.found is None:
            streamed += stops.push(piece, is_last=count == len(pieces))
    assert (streamed, stops.found or "") == text.partition(stop)[:2]


def parse(parser, pieces):
    parser = parser({"f", "g", "a-b-c"})
    found = [x for piece in pieces for x in parser.push(piece, False)] + parser.push("", True)
    calls = [(x.name, json.loads(x.arguments)) for x in found if isinstance(x, ParsedToolCall)]
    return "".join(x for x in found if isinstance(x, str)), calls


F, G = '{"name": "f", "arguments": {"x": "</tool_call>;"}}', '{"name": "g", "parameters": {}}'
BOTH = [("f", {"x": "</tool_call>;"}), ("g", {})]
PARSED = [
    (
        HermesParser,
        f"Well.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
        "Well.",
        BOTH,
    ),
    (HermesParser, f"<tool_call>{F}</tool_call> and so", " and so", BOTH[:1]),
    (HermesParser, f"<tool_call>{G}</tool_", "", BOTH[1:]),
    (HermesParser, f"<tool_call>?</tool_call><tool_call>{G}", "<tool_call>?</tool_call>", BOTH[1:]),
    (JsonParser, f"<|python_tag|>{F}; {G}", "", BOTH),
    (JsonParser, f"[{F}, {G}]", "", BOTH),
    (JsonParser, f'[{F}, {{"name": "g', ', {"name": "g', BOTH[:1]),
    (MistralParser, f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
    (MistralParser, 'So. [TOOL_CALLS]f[ARGS]{"x": "</tool_call>;"}[TOOL_CALLS]g{}', "So.", BOTH),
    (MistralParser, "[TOOL_CALLS]g[CALL_ID]abc123DEF[ARGS]{} Done", " Done", BOTH[1:]),
    (PythonicParser, """ [f(x='</tool_call>;'),\n g(),]\n""", "", BOTH),
    (PythonicParser, "<|python_start|>[g()]<|python_end|>", "", BOTH[1:]),
    (
        PythonicParser,
        '[f(x=")]", y=[-1.5, (true, None)])] So',
        " So",
        [("f", {"x": ")]", "y": [-1.5, [True, None]]})],
    ),
    (PythonicParser, "[a-b-c(x={'k': null})]", "", [("a-b-c", {"x": {"k": None}})]),
]
NO_CALLS = [
    *("", "a < b \n", "<tool_", '<tool_call>{"name": "f", "argu', "[1, 2]", '{"name": "Ann"}'),
    *('<tool_call>{"name": "other"}</tool_call>', '{"name": "f", "arguments": 3}', "{" * 3000),
    *("[TOOL_", "[TOOL_CALLS]", '[TOOL_CALLS]f{"x', "[TOOL_CALLS]other{}", "[TOOL_CALLS][]"),
    *(
        "[f(1)]",
        "[f(x=open('a'))]",
        "[f(x=y)]",
        "[f(x={1})]",
        "[f(**a)]",
        "[f(), other()]",
        "[f(x=",
    ),
    *("[a link](b)", "[f(x=" + "[" * 3000 + ")]", "[f(x=" + "-" * 3000 + "1)]"),
]


@pytest.mark.parametrize(("parser", "text", "content", "calls"), PARSED)
@given(cuts)
def test_tool_calls_are_found_wherever_tokens_end(parser, text, content, calls, points):
    assert parse(parser, cut(text, points)) == (content, calls)


@pytest.mark.parametrize("parser", dict.fromkeys(PARSERS.values()))
@given(st.sampled_from(NO_CALLS), cuts)
def test_what_is_no_call_stays_text(parser, text, points):
    assert parse(parser, cut(text, points)) == (text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("possible", "\n<think>a <b</think>\n\n c</think>", ("a <b", " c</think>")),
        ("possible", " no <think>a</think>", ("", " no <think>a</think>")),
        ("possible", "<thin", ("", "<thin")),
        ("possible", "<think>cut </thi", ("cut </thi", "")),
        ("open", "a</think>b", ("a", "b")),
        ("open", "<think></think>b", ("", "b")),
        ("over", "\n<think>a</think>b", ("", "\n<think>a</think>b")),
    ],
)
@given(cuts)
def test_thinking_is_split_off_wherever_tokens_end(thinking, text, expected, points):
    splitter = ThinkingSplitter(thinking)
    found = [*(splitter.push(piece, False) for piece in cut(text, points)), splitter.push("", True)]
    assert tuple(map("".join, zip(*found, strict=True))) == expected
