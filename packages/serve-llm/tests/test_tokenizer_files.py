"""Tokenizers give the ids that their own libraries give, whichever class transformers picks."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from rankwise.comm import RankwiseError
from rankwise.serve._errors import reason_of
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._models.loaders.config import read_config
from rankwise.serve._models.loaders.source import ModelSource
from testkit import processes
from testkit.models import byte_fallback_tokenizer, tiny_checkpoint

TEXT = "a big  cab,\n é你😀 123"
KINDS = ["llama", "mistral", "qwen2"]


def load(folder, kind, template=None):
    """With the class that DeepSeek's and Llama 2's files both name."""
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    return Tokenizer(folder, read_config(ModelSource(str(folder)), False)[2], template, False)


def assert_reads_as(tokenizer, tokens):
    assert tokenizer.encode(TEXT, False, "prompt") == tokens
    assert tokenizer.decode(tokens) == TEXT


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_byte_level", [True, False])
def test_tokenizer_json_decides_the_scheme(kind, is_byte_level, tmp_path):
    if is_byte_level:
        shutil.copy(tiny_checkpoint("llama") / "tokenizer.json", tmp_path)
    else:
        byte_fallback_tokenizer().save_pretrained(tmp_path)
    own = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert_reads_as(load(tmp_path, kind), own.encode(TEXT, add_special_tokens=False).ids)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_model_alone_is_enough(kind, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a big cab is in the bay, and the big bag is in a cab"]),
        model_prefix=str(tmp_path / "tokenizer"),
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert_reads_as(load(tmp_path, kind), own.encode(TEXT))


@pytest.mark.heavy
def test_mistral_common_changes_no_token_and_no_template(tmp_path):
    # Apart from the other packages, since it changes what transformers gives to every test.
    extra, folder = tmp_path / "extra", tmp_path / "model"
    wanted = ["mistral-common", "pillow", "pycountry", "pydantic-extra-types", "tiktoken"]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", extra]
    processes.run([*pip, *wanted], check=True)
    byte_fallback_tokenizer().save_pretrained(folder)
    shutil.copy(min(extra.glob("mistral_common/data/tekken*.json")), folder / "tekken.json")
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    source = f"""
        import pathlib, runpy, transformers
        tests, folder = runpy.run_path({__file__!r}), pathlib.Path({str(folder)!r})
        for kind in ("mistral", "ministral"):
            ours = tests["load"](folder, kind, "{{{{ messages[0].content }}}}!")
            tests["assert_reads_as"](ours, {own.encode(TEXT, add_special_tokens=False).ids})
            assert ours.render([{{"role": "user", "content": "Hi"}}], {{}}) == "Hi!"
        print(type(transformers.AutoTokenizer.from_pretrained(folder)).__name__)
    """
    path = os.pathsep.join([str(extra), str(Path(processes.__file__).parents[1])])
    result = processes.run(processes.python(source), env=os.environ | {"PYTHONPATH": path})
    assert result.stdout.strip() == "MistralCommonBackend", result.stderr


def test_a_damaged_tokenizer_model_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs\n")
    with pytest.raises(RankwiseError, match=r"tokenizer\.model can't be read by SentencePiece"):
        load(tmp_path, "llama")


def test_a_template_s_complaint_arrives_whole(tmp_path):
    byte_fallback_tokenizer().save_pretrained(tmp_path)
    tokenizer = load(tmp_path, "llama", "{{ raise_exception('Bad:\\n roles must alternate') }}")
    with pytest.raises(RankwiseError, match="Bad: roles must alternate"):
        tokenizer.render([{"role": "user", "content": "Hi"}], {})


def test_a_reason_keeps_its_ends_its_cause_and_if_need_be_its_type():
    long = reason_of(ValueError("first\n" + "x" * 10**6 + "\nlast"))
    assert (long[:6], long[-5:], len(long) < 2000) == ("first ", " last", True)
    error = OSError("offline?")
    error.__cause__ = ConnectionError("bad certificate")
    assert reason_of(error) == "offline? Caused by: bad certificate"
    assert (reason_of(KeyError("a")), reason_of(MemoryError())) == ("KeyError 'a'", "MemoryError")
