"""A server with a SentencePiece tokenizer, whose folder changes under it."""

import shutil

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from testkit.models import byte_fallback_tokenizer, tiny_checkpoint
from testkit.servers import serving

TOKENIZER = byte_fallback_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path_factory.mktemp("serve") / "model")
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--kv-cache-memory-bytes", 10**7) as server:
        yield server


def saying(piece, **options):
    return {"logit_bias": {TOKENIZER.convert_tokens_to_ids(piece): 100}, "logprobs": 0, **options}


def whole_and_streamed(server, prompt, **options):
    """The text and the offsets, once both ways are seen to agree."""
    (whole,) = server.complete(prompt, **options).choices
    pieces = [chunk.choices[0] for chunk in server.complete(prompt, stream=True, **options)]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [x for piece in pieces for x in piece.logprobs.text_offset] == whole.logprobs.text_offset
    return whole.text, whole.logprobs.text_offset


def test_bytes_after_a_prompt_that_ends_in_bytes(server):
    found = whole_and_streamed(server, "你好吗", **saying("<0x0A>", max_tokens=3))
    assert found == ("\n\n\n", [0, 1, 2])


def test_offsets_index_the_echoed_text(server):
    options = saying("▁a", echo=True, max_tokens=2)
    # <s>, ▁c, a, f, and é's two bytes
    assert whole_and_streamed(server, "café", **options) == ("café a a", [0, 0, 1, 2, 3, 3, 4, 6])
    found = whole_and_streamed(server, TOKENIZER.encode("café"), **options)
    assert found == ("<s> café a a", [0, 3, 5, 6, 7, 7, 8, 10])
    with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
        server.complete([-1], **options)


def test_no_offset_points_into_a_stop_string(server):
    assert whole_and_streamed(server, "b", **saying("▁a", stop="a a")) == (" ", [0, 1])


def test_a_regex_is_refused_with_its_fault(server):
    with pytest.raises(openai.BadRequestError, match="unclosed group"):
        server.complete("a", extra_body={"structured_outputs": {"regex": "a(b"}})


@pytest.mark.heavy
def test_a_restart_has_the_same_weights_or_ends_the_server(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    path, options = folder / "model.safetensors", {"seed": 1, "logprobs": 0}
    with serving(folder, "-tp", 2, "--max-restarts", 2) as server:
        before = server.complete("a", **options).choices
        shutil.copyfile(path, folder / "copy").replace(path)
        server.workers()[0].kill()
        assert server.complete("a", **options).choices == before

        held = {name: weight.clone() for name, weight in load_file(path).items()}
        held["lm_head.weight"][-1, -1] += torch.finfo().eps  # which only rank 1 reads
        save_file(held, path, {"format": "pt"})
        assert server.complete("a", **options).choices == before
        server.workers()[0].kill()
        with pytest.raises(openai.InternalServerError, match="safetensors has changed"):
            server.complete("a", **options)
        assert server.program.wait(60) == 1
