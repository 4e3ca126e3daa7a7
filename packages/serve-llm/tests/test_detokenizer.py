"""Generated text and its offsets, against the tokenizer's own decoding."""

import codecs
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

from rankwise.serve import SamplingParams
from rankwise.serve._engine.protocol import TokenUpdate
from rankwise.serve._frontend.output_processor import _Choice
from rankwise.serve._frontend.tokenizer import Tokenizer
from testkit.models import DISTILGPT2, byte_fallback_tokenizer

CHARACTERS = "ab z.\né你好😀\ufffd"
texts = st.lists(st.sampled_from([*CHARACTERS, "<special>"]), max_size=12).map("".join)
# Text, with bytes that may be part of no character, and ids that the tokenizer lacks.
scraps = st.lists(
    st.sampled_from([*CHARACTERS, "<special>", None, *b"\n \x80\xa0\xbd\xc3\xe4\xed\xf0\xff"]),
    max_size=10,
)


class Pair:
    """Our tokenizer and transformers'."""

    def __init__(self, theirs, folder):
        theirs.save_pretrained(folder)
        self.theirs, self.ours = theirs, Tokenizer(folder, None, None, False)
        spelt = {byte: f"<0x{byte:02X}>" for byte in range(256)}
        self.falls_back = "<0x00>" in theirs.get_vocab()
        spelt = spelt if self.falls_back else bytes_to_unicode()
        self.bytes = {byte: theirs.convert_tokens_to_ids(piece) for byte, piece in spelt.items()}

    def text(self, text):
        return text.replace("<special>", self.theirs.eos_token)

    def tokens(self, parts):
        found = []
        for part in parts:
            if isinstance(part, str):
                found += self.theirs.encode(self.text(part), add_special_tokens=False)
            else:
                found.append(len(self.theirs) + 5 if part is None else self.bytes[part])
        return found

    def decode(self, tokens, skip=True):
        return self.theirs.decode(tokens, skip, clean_up_tokenization_spaces=False)

    def deltas(self, prompt, tokens, **params):
        request, found = SimpleNamespace(prompt=prompt), []
        choice = _Choice(0, request, SamplingParams(**params), self.ours)
        for count, token in enumerate(tokens, 1):
            reason = "length" if count == len(tokens) else None
            found.append(choice.process(TokenUpdate(0, token, None, None, reason)))
            if found[-1].finish_reason:
                break
        return found

    def generated(self, *args, **params):
        return "".join(delta.text for delta in self.deltas(*args, **params))


@pytest.fixture(scope="module", params=["byte fallback", "byte level"])
def pair(request, tmp_path_factory):
    falls_back = request.param == "byte fallback"
    load = transformers.AutoTokenizer.from_pretrained
    theirs = byte_fallback_tokenizer() if falls_back else load(DISTILGPT2)
    return Pair(theirs, tmp_path_factory.mktemp("tokenizer"))


@settings(max_examples=200)
@given(texts, texts, st.booleans())
@example("你好吗", "\n\n\n", True)
@example("a" + "<special>" * 9, " a", True)
@example("你" * 100, "好" * 100 + "\ufffd", True)
def test_text_is_what_decoding_adds_to_the_prompt(pair, prompt, text, skip):
    prompt, tokens = pair.theirs.encode(pair.text(prompt)), pair.tokens([text])
    known = pair.decode(prompt, skip)
    found = pair.generated(prompt, tokens, skip_special_tokens=skip)
    assert known + found == pair.decode(prompt + tokens, skip)


@settings(max_examples=400)
@given(scraps, scraps, st.booleans())
def test_and_so_it_is_with_broken_characters(pair, prompt, parts, skip):
    prompt, tokens = pair.tokens(prompt), pair.tokens([*parts, "a"])
    known, whole = pair.decode(prompt, skip), pair.decode(prompt + tokens, skip)
    found = pair.generated(prompt, tokens, skip_special_tokens=skip)
    if whole.startswith(known):
        assert known + found == whole
    else:  # the tokens have completed or spoiled the prompt's last characters
        assert whole.endswith(found)
        assert len(whole) - len(found) <= len(known) + len(prompt)


@given(st.text(CHARACTERS, max_size=8), st.data())
def test_a_prompt_or_an_answer_may_end_inside_a_character(pair, text, data):
    spelt = f"a{text}".encode()
    start = data.draw(st.integers(1, len(spelt)))
    end = data.draw(st.integers(start, len(spelt)))
    reader = codecs.getincrementaldecoder("utf-8")()
    reader.decode(spelt[:start])
    found = pair.generated(pair.tokens(spelt[:start]), pair.tokens(spelt[start:end]))
    # A replacement character that is completed reads as it did in the prompt.
    if not (reader.buffer and "\ufffd" in text):
        assert found == reader.decode(spelt[start:end])


def without_letters():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=[])


def digits_alone(has_spaces):
    """With no token for what is unknown, so that encoding a letter raises."""
    vocab = {piece: index for index, piece in enumerate(["▁", "1", "2", "▁1", "▁2"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab))
    if has_spaces:
        backend.decoder = tokenizers.decoders.Metaspace()
    return transformers.TokenizersBackend(tokenizer_object=backend)


def with_decoder(decoder, *pieces):
    vocab = {piece: index for index, piece in enumerate(["<unk>", *pieces])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    backend.decoder = decoder
    return transformers.TokenizersBackend(tokenizer_object=backend, unk_token="<unk>")


@pytest.mark.parametrize(
    ("make", "pieces"),
    [
        (without_letters, ["▁", "<0xE4>", "<0xBD>", "<0xA0>", "<0x20>", "<0x61>"]),
        (lambda: digits_alone(True), ["▁1", "▁", "2", "▁2"]),
        (lambda: digits_alone(False), ["1", "2", "1"]),
        (
            lambda: with_decoder(without_letters().backend_tokenizer.decoder, "▁1", "▁2"),
            ["▁1", "▁2", "▁1", "▁2"],
        ),
        (
            lambda: with_decoder(tokenizers.decoders.BPEDecoder(), "a", "b</w>"),
            ["a", "b</w>", "a", "b</w>", "b</w>"],
        ),
    ],
    ids=["bytes", "digits", "words", "unknown letters", "spaces after words"],
)
def test_an_unusual_vocabulary_streams_as_it_decodes(make, pieces, tmp_path):
    theirs = make()
    theirs.save_pretrained(tmp_path)
    first, *rest = tokens = theirs.convert_tokens_to_ids(pieces)
    detokenizer = Tokenizer(tmp_path, None, None, False).detokenizer([first], True)
    found = "".join(map(detokenizer.push, rest)) + detokenizer.finish()
    assert theirs.decode([first]) + found == theirs.decode(tokens)


def test_an_offset_counts_the_broken_character_before_it(pair):
    deltas = pair.deltas(pair.tokens("a"), pair.tokens([0xE4, "a"]))
    assert deltas[-1].offset == 1


def test_a_long_run_of_bytes_streams_before_it_ends(pair):
    deltas = pair.deltas(pair.tokens("a"), pair.tokens(("😀" * 100).encode()))
    assert sum(len(delta.text) for delta in deltas[:100]) > 10


@given(st.text("a\né", max_size=10), st.text("a\né", min_size=1, max_size=2), st.integers(0, 5))
def test_a_stop_string_ends_the_answer_at_the_token_that_completes_it(pair, text, stop, least):
    spelt = text.encode()
    deltas = pair.deltas(pair.tokens("a"), pair.tokens(spelt), stop=stop, min_tokens=least)
    exempt = spelt[:least].decode(errors="ignore")
    before, met, _ = text[len(exempt) :].partition(stop)
    assert "".join(delta.text for delta in deltas) == exempt + before
    assert len(deltas) == len((exempt + before + met).encode())


@given(st.text(CHARACTERS, min_size=1, max_size=10))
def test_a_token_s_offset_is_that_of_the_character_where_it_begins(pair, text):
    tokens = pair.tokens([text])
    spelt = [pair.ours.token_bytes(token) for token in tokens]
    space = " " * (pair.falls_back and not text.startswith(" "))
    assert b"".join(spelt) == (space + text).encode()
    starts = [len(b"".join(spelt[:i]).decode(errors="ignore")) for i in range(len(tokens))]
    assert [delta.offset for delta in pair.deltas(pair.tokens("a"), tokens)] == starts

    prompt = pair.theirs.encode(text)
    bos = [0] * (len(prompt) - len(tokens))
    assert pair.ours.offsets(prompt, text, True) == bos + [max(x - len(space), 0) for x in starts]
    shift = len(pair.decode(prompt[: len(bos)], skip=False))
    assert pair.ours.offsets(prompt, pair.decode(prompt, skip=False), None) == bos + [
        shift + start for start in starts
    ]
