"""GGUF files: their weights, configs and tokenizers, how they are found, and what is refused."""

import json
import shutil
import struct
from dataclasses import replace
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
import transformers

from rankwise.comm import SetupError
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.cache_sizing import _weight_bytes
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._frontend.generation_config import end_tokens, sampling_defaults
from rankwise.serve._frontend.gguf_files import generation_folder
from rankwise.serve._kernels.memory import Arena
from rankwise.serve._models.loaders.checkpoint import CheckpointReader
from rankwise.serve._models.loaders.gguf import source_of
from rankwise.serve._models.loaders.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._worker.settings import WorkerContext
from testkit.hub import local_hub
from testkit.layouts import checked_model, loaded, lone_logits
from testkit.models import END, SMOL, one_thread, random_tokens, reference_model
from testkit.quantized import (
    MIXED,
    gguf_sized,
    gguf_tokenizer,
    logits_of,
    mixed_reference,
    model_with,
    write_gguf,
)

TOKENS = random_tokens(100)
PARTS = sorted(MIXED.parent.glob("*.gguf"))
F32 = gguf.GGMLQuantizationType.F32


def assert_as_in_transformers(path, model):
    expected = logits_of(model, TOKENS)
    found = lone_logits(path, TOKENS, enforce_eager=True, dtype="float32")
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    # The native kernels round activations to 8 bits.
    assert (lone_logits(path, TOKENS) - expected).norm() < 0.04 * expected.norm()


def llama(**changes):
    return write_gguf(gguf_sized("llama"), **changes)[0]


def test_a_split_file_from_llama_cpp_with_every_type_and_llama_3s_rope():
    types = {tensor.type for tensor in source_of(str(MIXED)).header.tensors.values()}
    assert types == {*FLOAT_TYPES, *BLOCK_TYPES}
    assert_as_in_transformers(MIXED, mixed_reference())


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
def test_each_architecture(family):
    folder = gguf_sized(family)
    path, weights = write_gguf(folder, "Q5_1")
    assert_as_in_transformers(path, model_with(reference_model(folder).config, weights))


@pytest.mark.parametrize("kind", FLOAT_TYPES)
def test_floats_keep_their_values_and_norms_their_32_bits(kind):
    folder = gguf_sized("llama", num_hidden_layers=1)
    path, weights = write_gguf(folder, kind)
    # A first token's only value goes through the cache, which has 16 bits unless the file has 32.
    model = model_with(reference_model(folder).config, weights)
    if kind != "F32":
        values = model.model.layers[0].self_attn.v_proj
        values.register_forward_hook(lambda _, __, output: output.half().float())
    torch.testing.assert_close(lone_logits(path, [7]), logits_of(model, [7]), atol=1e-4, rtol=0)


def test_linear_rope_scaling_and_overrides():
    path, weights = write_gguf(gguf_sized("llama"), settings={"llama.rope.scaling.factor": 4.0})
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0}
    config = transformers.AutoConfig.from_pretrained(gguf_sized("llama"), rope_parameters=rope)
    assert_as_in_transformers(path, model_with(config, weights))
    source = source_of(str(path), overrides={"max_position_embeddings": 77})
    assert read_model(source, False)[0].spec.max_positions == 77


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_quantising_at_load_equals_serving_the_quantised_file(kind):
    folder = gguf_sized("llama")
    tables = gguf.GGUFReader(write_gguf(folder, "Q8_0")[0]).tensors
    tables = {x.name: (x.data, x.tensor_type) for x in tables if x.shape[-1] == 301}
    expected = lone_logits(write_gguf(folder, kind, tensors=tables)[0], TOKENS, dtype="float32")
    for model in (folder, write_gguf(folder)[0]):
        assert torch.equal(lone_logits(model, TOKENS, quantization=kind), expected)


def test_a_rank_reads_only_its_slice_and_keeps_it_quantised(monkeypatch):
    read, kept, take, checked = [], [], Arena.take, CheckpointReader._checked
    monkeypatch.setattr(Arena, "take", lambda *a: kept.append(take(*a)) or kept[-1])
    monkeypatch.setattr(
        CheckpointReader, "_checked", lambda *a: read.append(a[2].nbytes) or checked(*a)
    )
    for path in (MIXED, write_gguf(gguf_sized("qwen2", intermediate_size=1024), "Q4_0")[0]):
        model = checked_model(path)
        size = sum(tensor.size for tensor in model.source.header.tensors.values())
        for tp, most in ((1, 1.1), (2, 0.7)):
            plan = make_plan(EngineOptions(tensor_parallel_size=tp), model)
            del read[:], kept[:]
            with one_thread():
                loaded(plan.settings, WorkerContext(plan.stages[0], 0, None, 0, 1))
            held = sum(each.nbytes for each in kept)
            assert size / tp * 0.9 < sum(read) <= size * most
            assert size / tp * 0.9 < held <= size * most
            assert _weight_bytes(plan, plan.shards[0]) == pytest.approx(held, rel=0.25)


def test_a_sentencepiece_vocabulary_gives_llama_cpps_tokens():
    tokenizer = gguf_tokenizer(MIXED)
    for text, tokens in json.loads((MIXED.parent / "tokens.json").read_text()).items():
        assert tokenizer.encode(text, True, "prompt") == tokens
        assert "<s>" in text or tokenizer.decode(tokens, skip_special_tokens=True) == text
    assert tokenizer.render([{"role": "user", "content": "Hi"}], {}) == "<s>[user] Hi"
    assert tokenizer.end_token == 2
    assert tokenizer.as_json  # so structured output works


def test_a_published_vocabulary_gives_the_tokens_of_its_own_tokenizer():
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL)
    merges = json.loads(theirs.backend_tokenizer.to_str())["model"]["merges"]
    ids = range(len(theirs))
    settings = {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": theirs.convert_ids_to_tokens(ids),
        "tokenizer.ggml.token_type": [3 if i in theirs.added_tokens_decoder else 1 for i in ids],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.chat_template": theirs.chat_template,
    }
    ours = gguf_tokenizer(llama(settings=settings))
    own = transformers.TokenizersBackend.from_pretrained(SMOL)
    for text in ["In 1871,  it's   12.5%\n\n  x", "<|im_start|>é 日本 🙂<|im_end|>", "a  1"]:
        assert (tokens := ours.encode(text, True, "prompt")) == own.encode(text)
        assert ours.decode(tokens) == text
    chat = [{"role": "user", "content": "Hi"}]
    assert ours.render(chat, {}) == theirs.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    ("splitter", "words"),
    [
        ("gpt-2", "I|'|M|Ġ12345|ĠcamelCase|!|ĊĊ"),
        ("smollm", "I|'|M|Ġ|1|2|3|4|5|ĠcamelCase|!|ĊĊ"),
        ("llama-bpe", "I|'M|Ġ|123|45|ĠcamelCase|!ĊĊ"),
        ("qwen2", "I|'M|Ġ|1|2|3|4|5|ĠcamelCase|!ĊĊ"),
        ("gpt-4o", "I'M|Ġ|123|45|Ġcamel|Case|!ĊĊ"),
        ("tekken", "I|'M|Ġ|1|2|3|4|5|Ġcamel|Case|!ĊĊ"),
    ],
)
def test_the_files_pre_tokenizer_decides_the_words_and_the_first_token(splitter, words):
    settings = {"tokenizer.ggml.pre": splitter, "tokenizer.ggml.bos_token_id": END}
    tokenizer = gguf_tokenizer(llama(settings=settings))
    split = tokenizer.pretrained.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    assert "|".join(word for word, _ in split("I'M 12345 camelCase!\n\n")) == words
    assert tokenizer.encode("", True, "prompt") == [END] * (splitter in ("llama-bpe", "tekken"))


def test_end_tokens_sampling_defaults_and_named_templates_come_from_the_file():
    settings = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    settings |= {"tokenizer.ggml.eot_token_id": 10, "tokenizer.chat_template.tool_use": "{{ 1 }}"}
    path = llama(settings=settings)
    with generation_folder(source_of(str(path))) as folder:
        assert sampling_defaults(folder, "auto") == {"temperature": 0.7, "top_k": 20}
        assert end_tokens(folder, None, 301) == {END, 10}
    tokenizer = gguf_tokenizer(path)
    assert (tokenizer.template([{}]), "messages" in tokenizer.template()) == ("{{ 1 }}", True)


@pytest.mark.parametrize("changes", [{"tokenizer.ggml.pre": "x"}, {"tokenizer.ggml.model": "x"}])
def test_an_unknown_tokenizer_is_refused_with_the_remedy(changes):
    with pytest.raises(SetupError, match=r"tokenizer 'x', .* give --tokenizer"):
        gguf_tokenizer(llama(settings=changes))


def blocks(kind, shape):
    kind = gguf.GGMLQuantizationType[kind]
    return np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), kind


def floats(*shape, value=1.0):
    return np.full(shape, value, np.float32), F32


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({}, {"blk.0.ffn_up.weight": blocks("Q2_K", (1, 256))}, "type Q2_K, which is not supp"),
        ({}, {"blk.0.ffn_up.weight": blocks("MXFP4", (288, 96))}, "type MXFP4, which is not"),
        ({"general.architecture": "rwkv6"}, {}, "architecture 'rwkv6', which is not supported"),
        ({"general.type": "adapter"}, {}, "not a model, but of type 'adapter'"),
        ({"llama.expert_count": 8}, {}, "lacks llama.expert_used_count"),
        ({"llama.attention.head_count_kv": [3, 6]}, {}, r"head_count_kv as \[3, 6\]"),
        ({"llama.attention.rope_pattern": [True, False]}, {}, "rope_pattern' set to"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "attn_factor' set to 2.0"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "each frequency in rope_factors_long"),
        ({}, {"blk.0.attn_qkv.weight": floats(192, 96)}, "blk.0.attn_q.weight twice"),
        ({}, {"blk.0.attn_qkv.weight": floats(190, 96)}, "not as 192 rows"),
        ({"llama.rope.dimension_count": 8}, {}, "'llama.rope.dimension_count' set to 8"),
        ({"llama.attention.sliding_window": 64}, {}, "'llama.attention.sliding_window' set to 64"),
        ({"llama.logit_scale": 8.0}, {}, "'llama.logit_scale' set to 8.0"),
        ({"llama.rope.scaling.type": "ntk"}, {}, "rope scaling of type 'ntk'"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.block_count": "2"}, {}, "has llama.block_count as '2'"),
        ({"llama.block_count": 2**30}, {}, "too few weights for 1073741824 layers"),
        ({"llama.block_count": 1}, {}, "has the weight blk.1.*no place for"),
        ({"llama.feed_forward_length": 320}, {}, r"ffn_gate.weight as \(288, 96\) .* \(320, 96\)"),
        ({}, {"blk.1.attn_k.weight": None}, "model.gguf lacks the weight blk.1.attn_k.weight"),
        ({}, {"output_norm.weight": blocks("Q8_0", (96,))}, "of Q8_0, not .* of floats"),
        ({}, {"rope_freqs.weight": floats(8, value=0)}, "lacks a factor above 0"),
    ],
)
def test_what_is_unsupported_or_inconsistent_is_named(settings, tensors, message):
    with pytest.raises(SetupError, match=message):
        checked_model(llama(settings=settings, tensors=tensors))


def test_settings_that_change_nothing_are_accepted():
    settings = {"expert_count": 0, "attention.sliding_window": 512, "rope.dimension_count": 16}
    settings |= {"attention.head_count_kv": [3, 3], "ssm.state_size": 8, "expert_group_count": 1}
    path = llama(settings={f"llama.{key}": value for key, value in settings.items()})
    assert checked_model(path).spec == checked_model(llama()).spec


def test_a_scale_that_is_not_finite_is_refused():
    data, kind = blocks("Q8_0", (288, 96))
    data.view(np.float16)[200, 17] = np.inf
    with pytest.raises(SetupError, match=r"blk.1.ffn_up.weight in .* scale that is not finite"):
        lone_logits(llama(tensors={"blk.1.ffn_up.weight": (data, kind)}), TOKENS)


def test_a_file_that_is_cut_short_anywhere_or_is_no_gguf_says_so(tmp_path):
    whole, path = llama().read_bytes(), tmp_path / "cut.gguf"
    for size in (5, 23, 100, 1000, 3000, 6000, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(SetupError, match=f"cut.gguf .*cut short: it has {size:,} bytes"):
            source_of(str(path))
    for text in (b"", b"<!DOCTYPE html>", b"version https://git-lfs"):
        path.write_bytes(text)
        with pytest.raises(SetupError, match=f"not a GGUF file: it starts with {text!r}"):
            source_of(str(path))
    after_name = whole.index(b"output_norm.weight") + len("output_norm.weight")
    path.write_bytes(whole[: after_name + 16] + struct.pack("<Q", 0) + whole[after_name + 24 :])
    with pytest.raises(SetupError, match="in the same bytes"):
        source_of(str(path))
    path.write_bytes(whole[: after_name + 12] + struct.pack("<I", 31) + whole[after_name + 16 :])
    with pytest.raises(SetupError, match="type Q4_0_4_4, which is not supported"):
        source_of(str(path))
    with pytest.raises(SetupError, match=r"there is no file .*missing\.gguf"):
        source_of(str(tmp_path / "missing.gguf"))


def test_any_part_of_a_split_file_stands_for_it_and_a_lost_one_is_named(tmp_path):
    assert source_of(str(PARTS[1])).header.files == [part.name for part in PARTS]
    first = shutil.copy(PARTS[0], tmp_path)
    with pytest.raises(SetupError, match=f"cannot read .*{PARTS[1].name}"):
        source_of(first)
    shutil.copy(PARTS[0], tmp_path / PARTS[1].name)
    with pytest.raises(SetupError, match="is not part 2"):
        source_of(first)
    with pytest.raises(SetupError, match="one of 2 parts; keep them"):
        source_of(str(shutil.copy(PARTS[0], tmp_path / "renamed.gguf")))


def test_a_restarted_worker_refuses_a_file_that_has_changed(tmp_path):
    path = tmp_path / "sha256-0123 [1]"  # Ollama's have no suffix
    path.write_bytes(data := llama(kind="Q4_0").read_bytes())
    plan = make_plan(EngineOptions(), checked_model(path))
    settings, context = (
        replace(plan.settings, threads=1),
        WorkerContext(plan.stages[0], 0, None, 0, 1),
    )
    with one_thread():
        first = loaded(settings, context)._weights.verify(None)
        assert loaded(settings, context)._weights.verify(first) == first
        path.write_bytes(data[:-100] + bytes([data[-100] ^ 1]) + data[-99:])
        with pytest.raises(SetupError, match="has changed"):
            loaded(settings, context)._weights.verify(first)


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    whole = llama()
    for name in (
        "m-Q8_0",
        "m.q4_0",
        "m-IQ4_NL",
        "m-BF16",
        "m-f16",
        "mmproj-f16",
        "a-Q6_K",
        "b-Q6_K",
    ):
        shutil.copy(whole, folder / f"{name}.gguf")
    shutil.copy(whole, folder / "m-Q8_0-00001-of-00001.gguf")
    shutil.copytree(MIXED.parent, folder / "Q4_K_M", ignore=shutil.ignore_patterns("*.json"))
    return folder


def test_only_the_named_type_comes_from_the_hub(repository, tmp_path):
    with local_hub(repository, tmp_path / "cache") as hub:
        for name, files in {
            "some/model:Q4_0": ["m.q4_0.gguf"],
            "some/model:F16": ["m-f16.gguf"],
            "some/model:Q8_0": ["m-Q8_0.gguf"],
            "some/model/a-Q6_K.gguf": ["a-Q6_K.gguf"],
            "some/model:q4_k_m": [f"Q4_K_M/{part.name}" for part in PARTS],
        }.items():
            hub.sent.clear()
            source = source_of(name)
            assert source.header.files == [file.rpartition("/")[2] for file in files]
            assert set(hub.sent) <= set(files)
            assert source.revision == hub.main
        assert torch.equal(lone_logits(name, TOKENS), lone_logits(MIXED, TOKENS))
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            assert source_of(name).header == source.header
        with pytest.raises(SetupError, match=r"no GGUF files for Q2_K; .*m-Q8_0\.gguf"):
            source_of("some/model:Q2_K")
        with pytest.raises(SetupError, match=r"has GGUF files .* some/model:Q4_K_M"):
            ModelSource("some/model").config_path()


def test_a_folder_takes_a_type_too(repository):
    assert source_of(f"{repository}:BF16").header.files == ["m-BF16.gguf"]
    with pytest.raises(SetupError, match=r"2 GGUF files for Q6_K; .*: a-Q6_K.gguf, b-Q6_K.gguf"):
        source_of(f"{repository}:Q6_K")
    with pytest.raises(SetupError, match=r"has GGUF files and no config\.json; name one"):
        checked_model(repository)
