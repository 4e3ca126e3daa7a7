"""The flags that change where a model comes from, and what its configs say."""

import json
import pickle
import shutil

import pytest
import torch
import transformers

from rankwise.comm import SetupError
from rankwise.serve import LLM, SamplingParams
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.generation_config import end_tokens, sampling_defaults
from rankwise.serve._frontend.tokenizer_files import tokenizer_source
from rankwise.serve._models.loaders.config import read_config
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from testkit.hub import local_hub
from testkit.models import END, random_tokens, reference_logits, tiny_checkpoint, tiny_config

LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")


def test_workers_compute_what_transformers_does_with_the_same_overrides(folder):
    overrides = {"rms_norm_eps": 0.1, "rope_parameters": {**LINEAR, "rope_theta": 90.0}}
    tokens = random_tokens(40)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, **overrides)
    with torch.no_grad():
        logits = reference(torch.tensor([tokens])).logits[0]
    assert not torch.allclose(logits, reference_logits(folder, tokens), atol=0.1)
    first = int(logits[-1].argmax())
    with LLM(
        folder, tensor_parallel_size=2, hf_overrides=overrides | {"eos_token_id": first}
    ) as llm:
        params = SamplingParams(temperature=0, prompt_logprobs=0)
        (result,) = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    pairs = zip(result.prompt_logprobs[1:], tokens[1:], strict=True)
    wanted = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
    assert [each[token].logprob for each, token in pairs] == pytest.approx(wanted, abs=1e-4)
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([first], "stop")


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ({"rope_theta": 7.0}, {"rope_type": "llama3", "factor": 8.0, "rope_theta": 7.0}),
        ({"rope_scaling": LINEAR}, {**LINEAR, "rope_theta": 500.0}),
        ({"rope_parameters": LINEAR}, {**LINEAR, "rope_theta": 500.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 500.0}),
    ],
)
def test_an_override_wins_in_old_and_new_names_alike(folder, is_old, overrides, wanted):
    written = json.loads((folder / "config.json").read_text())
    if is_old:
        rope = written.pop("rope_parameters")
        written |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (folder / "config.json").write_text(json.dumps(written))
    source = ModelSource(str(folder), overrides=overrides | {"torch_dtype": "float16"})
    _, spec, config = read_config(source, False)
    assert {key: spec.rope[key] for key in wanted} == wanted
    assert config.dtype == torch.float16


SLIDING = {"rope_type": "default", "rope_theta": 30.0}


@pytest.mark.parametrize("form", ["old", "new", "multimodal", "multimodal, nested"])
@pytest.mark.parametrize(
    ("overrides", "full", "sliding"),
    [
        ({"rope_theta": 7.0}, {"factor": 8.0, "rope_theta": 7.0}, SLIDING),
        ({"rope_scaling": LINEAR}, {**LINEAR, "rope_theta": 500.0}, SLIDING),
        ({"rope_parameters": LINEAR}, {**LINEAR, "rope_theta": 500.0}, SLIDING),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 500.0}, SLIDING),
        ({"rope_local_base_freq": 7.0}, {"factor": 8.0}, SLIDING | {"rope_theta": 7.0}),
        (
            {"rope_parameters": {"sliding_attention": LINEAR}},
            {"factor": 8.0, "rope_theta": 500.0},
            SLIDING | LINEAR,
        ),
    ],
)
def test_an_override_finds_its_type_of_layer_in_gemma_3(tmp_path, form, overrides, full, sliding):
    scaling = LINEAR | {"factor": 8.0}
    ropes = {"rope_theta": 500.0, "rope_local_base_freq": 30.0, "rope_scaling": scaling}
    family = "gemma3" if "multimodal" in form else "gemma3_text"
    written = tiny_config(family, num_hidden_layers=6, **ropes)
    if form == "new":
        written = transformers.Gemma3TextConfig.from_dict(written).to_dict()
    (tmp_path / "config.json").write_text(json.dumps(written))
    overrides = {"text_config": overrides} if "nested" in form else overrides
    _, spec, _ = read_config(ModelSource(str(tmp_path), overrides=overrides), False)
    assert {key: spec.rope_of(5)[key] for key in full} == full
    assert spec.rope_of(0) == sliding


@pytest.mark.parametrize(("positions", "longest"), [(512, 1600), (2000, 2000)])
def test_adding_yarn_lengthens_the_context(folder, positions, longest):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 400}
    overrides = {"rope_scaling": yarn, "max_position_embeddings": positions}
    _, spec, _ = read_config(ModelSource(str(folder), overrides=overrides), False)
    assert (spec.max_positions, spec.rope["rope_theta"]) == (longest, 500.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hf_overrides": {"rope_scaling": {"rope_type": "proportional"}}}, "proportional"),
        ({"hf_overrides": {"rope_theta": "1000"}}, "must be a number"),
        ({"hf_overrides": {"rope_scaling": LINEAR | {"factor": "2"}}}, "must be a number"),
        ({"hf_overrides": {"hidden_size": "wide"}}, "with --hf-overrides, is not a valid"),
        ({"hf_overrides": {"transformers_weights": "b.safetensors"}}, "no b.safetensors"),
        ({"override_generation_config": {"num_beams": 4}}, "'num_beams' in --override-gen"),
        ({"override_generation_config": {"top_p": 4}}, "--override-generation-config has a bad"),
        ({"override_generation_config": {"temperature": "0.2"}}, "temperature must be a number"),
        ({"override_generation_config": {"skip_special_tokens": "false"}}, "without quotes"),
        ({"override_generation_config": {"eos_token_id": "a"}}, "eos_token_id in --override-gen"),
    ],
)
def test_bad_overrides_are_named(folder, options, message):
    with pytest.raises(SetupError, match=message):
        LLM(folder, **options)


def test_generation_overrides_are_merged_over_the_defaults(folder):
    written = {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "max_new_tokens": 9, "eos_token_id": 7}
    (folder / "generation_config.json").write_text(json.dumps(written))
    overrides = {"temperature": 0, "top_k": None, "presence_penalty": 1.5, "do_sample": True}
    ours = {"temperature": 0, "presence_penalty": 1.5}
    defaults = sampling_defaults(folder, "auto", overrides)
    assert defaults == {**ours, "top_p": 0.9, "max_tokens": 9}
    assert sampling_defaults(folder, "vllm", overrides) == ours
    given = EngineOptions(override_generation_config={"max_new_tokens": 9, "eos_token_id": [8]})
    assert end_tokens(folder, None, 301, given) == {END, 8}


def test_every_download_goes_to_the_download_dir(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    downloads = tmp_path / "downloads"
    with local_hub(folder, tmp_path / "cache") as hub:
        first = hub.main
        (folder / "chat_template.jinja").write_text("newer")
        hub.commit(folder)
        model, _ = read_model(ModelSource("some/model", download_dir="downloads"), False)
        options = EngineOptions(download_dir="downloads", tokenizer_revision=first)
        tokenizer = tokenizer_source(model.source.name, model.source, options).folder()
        assert (tokenizer.is_relative_to(downloads), tokenizer.name) == (True, first)
        assert not (tokenizer / "model.safetensors").exists()
        # As on another node, which has another working directory and has yet to fetch it.
        there = pickle.loads(pickle.dumps(model.source))
        there._downloads.clear()
        shutil.rmtree(downloads)
        monkeypatch.chdir(folder)
        assert (there.folder() / "model.safetensors").resolve().is_relative_to(downloads)
        with pytest.raises(SetupError, match="give another --download-dir"):
            ModelSource("some/model", download_dir="config.json").config_path()
    assert not [*(tmp_path / "cache").glob("models--*")]
