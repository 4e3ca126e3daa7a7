"""Checkpoints as they are found in the wild, whole and broken."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rankwise.comm import RankwiseError
from rankwise.serve import LLM, SamplingParams
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.generation_config import end_tokens
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.naming import WeightId
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._models.loaders.weights import Weights
from testkit.models import (
    END,
    reference_continuation,
    reference_model,
    scripted_checkpoint,
    tiny_checkpoint,
)


@pytest.fixture
def copy(tmp_path):
    def make(family="llama", without=(), **settings):
        folder = shutil.copytree(tiny_checkpoint(family), tmp_path / "model")
        config = json.loads((folder / "config.json").read_text()) | settings
        config = {name: value for name, value in config.items() if name not in without}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


def model_in(folder):
    return read_model(ModelSource(str(folder)), trust_remote_code=True)[0]


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def refused(folder, message, **options):
    with pytest.raises(RankwiseError, match=message) as caught:
        LLM(folder, **options)
    assert "\n" not in str(caught.value)


def test_sharded_weights_and_files_saved_on_windows(copy):
    folder, original = copy(), tiny_checkpoint("llama")
    (folder / "model.safetensors").unlink()
    reference_model(original).save_pretrained(folder, max_shard_size="200KB")
    assert len(list(folder.glob("*.safetensors"))) > 5
    for name in ("config.json", "generation_config.json", "chat_template.jinja"):
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig", newline="\r\n")
    with LLM(folder, pipeline_parallel_size=2) as llm:
        messages = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "Hi"}]
        (result,) = llm.chat(messages, SamplingParams(temperature=0, ignore_eos=True))
    assert bytes(result.prompt_token_ids) == b"system: Hm\nuser: Hi"
    assert result.outputs[0].token_ids == reference_continuation(
        original, result.prompt_token_ids, 16
    )


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_older_spellings_mean_the_same(copy, key):
    newer = model_in(tiny_checkpoint("llama"))
    scaling = dict(newer.spec.rope)
    theta, scaling[key] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    gone = ("rope_parameters", "dtype", "head_dim", "architectures")
    older = model_in(
        copy(without=gone, rope_theta=theta, rope_scaling=scaling, torch_dtype="float16")
    )
    older.spec.rope.pop("type", None)
    assert (older.spec, older.dtype) == (newer.spec, "float16")


def test_gpt2_weights_without_their_prefix_and_with_old_buffers(copy):
    folder = copy("gpt2")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    edit_weights(folder, lambda w: {k.removeprefix("transformer."): v for k, v in w.items()} | mask)
    bare, prefixed = (Weights(model_in(each)) for each in (folder, tiny_checkpoint("gpt2")))
    bare.check()
    assert torch.equal(bare.floats(WeightId("down", 3)), prefixed.floats(WeightId("down", 3)))


UP = "model.layers.2.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != UP}, f"lacks the weight {UP}"),
        (lambda w: w | {"model.extra": torch.ones(1)}, "has the weight model.extra"),
        (lambda w: w | {UP: w[UP][1:]}, rf"has {UP} as \(299, 90\)"),
        (lambda w: w | {UP: w[UP].to(torch.int8)}, "of I8"),
    ],
)
def test_weights_that_do_not_fit_are_refused(copy, edit, message):
    folder = copy()
    edit_weights(folder, edit)
    refused(folder, message)


def test_a_multimodal_model_may_name_its_end_token_in_its_text_config(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": [1, 6]}}')
    assert end_tokens(tmp_path, 2, 10) == {1, 2, 6}
    options = EngineOptions(hf_overrides={"text_config": {"eos_token_id": 7}})
    assert end_tokens(tmp_path, 2, 10, options) == {2, 7}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["BertModel"]}, "BertModel, which is not supported.*LlamaForCausalLM"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_act": "relu"}, "hidden_act set to 'relu'"),
        ({"num_key_value_heads": 2}, "KV heads"),
        ({"num_hidden_layers": "four"}, "not a valid config"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "rope scaling of type proportional"),
    ],
)
def test_configs_that_cannot_be_served_are_refused(copy, settings, message):
    refused(copy(**settings), message)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "is this a model's folder"),
        ("config.json", '{"a": 1,}', "config.json is not valid JSON"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "cannot read .*model.safetensors"),
        ("tokenizer.json", None, "tokenizer"),
        ("generation_config.json", '{"top_p": 7}', "bad default .*top_p"),
        ("generation_config.json", '{"top_p": "0.5"}', "top_p must be a number, not '0.5'"),
    ],
)
def test_missing_and_damaged_files_are_named(copy, name, content, message):
    folder = copy()
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_text(content)
    refused(folder, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 10}, "the model has 9"),
        ({"pipeline_parallel_size": 0}, "--pipeline-parallel-size"),
        ({"max_model_len": 513}, "512 positions"),
        ({"block_size": 0}, "--block-size. must be 32"),
        ({"dtype": "int8"}, "--dtype"),
        ({"load_format": "tensorizer"}, "--load-format"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "at least max_model_len"),
        ({"chat_template": "missing.jinja"}, "chat template 'missing.jinja'"),
        ({"chat_template": "{% for %}"}, "chat template"),
        ({"generation_config": "nowhere"}, "nowhere/generation_config.json"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_bad_options_are_named(options, message):
    refused(tiny_checkpoint("llama"), message, **options)


def test_remote_code_runs_only_with_the_flag(copy, tmp_path):
    witness = tmp_path / "it ran"
    folder = copy("internlm2", witness=str(witness))
    refused(folder, "--trust-remote-code")
    assert not witness.exists()
    model_in(folder)
    assert witness.exists()


def test_a_chat_template_from_a_file_or_the_command_line(tmp_path):
    text = "{% for m in messages %}\n«{{ m.content }}»\n{% endfor %}"
    (tmp_path / "t.jinja").write_text(text, "utf-8-sig", newline="\r\n")
    for given in (text, str(tmp_path / "t.jinja")):
        tokenizer = Tokenizer(tiny_checkpoint("llama"), None, given, trust_remote_code=False)
        assert tokenizer.render([{"role": "user", "content": "{{ 1 }}"}], {}) == "«{{ 1 }}»\n"


def test_another_tokenizer_other_defaults_and_an_engine_seed(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.9, "max_new_tokens": 3}')
    other = scripted_checkpoint(["a new token"])
    options = {"tokenizer": str(other), "generation_config": str(tmp_path), "seed": 5}
    runs = []
    for _ in range(2):
        with LLM(tiny_checkpoint("gpt2"), **options) as llm:
            runs.append(llm.generate(["a new token"] * 2))
    first, second = runs[0]
    assert (first.prompt_token_ids, len(first.outputs[0].token_ids)) == ([END + 1], 3)
    assert first != second
    assert runs[0] == runs[1]


@pytest.mark.heavy
def test_a_rank_never_holds_much_more_than_its_share(capfd):
    folder = tiny_checkpoint(
        "llama", hidden_size=720, intermediate_size=2048, num_hidden_layers=16, vocab_size=8000
    )
    share = (folder / "model.safetensors").stat().st_size / 4

    def bytes_of(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def peaks(model):
        with LLM(model, tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
            return llm._service.engine_client.engine.executor.group.execute(bytes_of, "VmHWM")

    assert max(peaks(folder)) - min(peaks(tiny_checkpoint("llama"))) < 1.35 * share
    assert "Loading weights: 100%" in capfd.readouterr().err
