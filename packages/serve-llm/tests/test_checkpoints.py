"""A folder that transformers loads gives its logits here, or is refused for the true reason."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rankwise.comm import RankwiseError
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._step import Chunk
from rankwise.serve._worker.settings import WorkerContext
from rankwise.serve._worker.worker import Worker
from testkit.hub import local_hub
from testkit.models import random_tokens, reference_logits, tiny_checkpoint
from testkit.pushes import other_weights

TOKENS = random_tokens(60)
FILE, HEAD, EMBEDDING = "model.safetensors", "lm_head.weight", "model.embed_tokens.weight"
UP = "model.layers.2.mlp.up_proj.weight"
ALTERNATING = ["full_attention", "sliding_attention"] * 2


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def plan_for(name, trust=False, **options):
    model, _ = read_model(ModelSource(str(name)), trust)
    Weights(model).check()
    return make_plan(EngineOptions(**options), model)


def begun(plan):
    worker = Worker()
    worker.begin(plan.settings, WorkerContext(plan.stages[0], 0, None, 0, 1), 2)
    return worker


def finished(worker, expected=None):
    for _ in worker._shard.layers:
        worker.load_layer()
    return worker.finish(expected)


def logits(worker):
    rows = worker._layers([Chunk(TOKENS, 0, [0, 1])], None)
    return torch.cat([worker._logits((), part).clone() for part in rows.clone().split(40)])


def assert_is(plan, folder):
    finished(worker := begun(plan))
    torch.testing.assert_close(logits(worker), reference_logits(folder, TOKENS), atol=1e-4, rtol=0)


def config(**settings):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return edit


def weights(change):
    return lambda folder: save_file(change(load_file(folder / FILE)), folder / FILE)


def file(name, content):
    return lambda folder: (folder / name).write_text(content)


def renamed(new):
    return lambda folder: (folder / FILE).rename(folder / new)


def stale(name):
    return lambda folder: save_file(other_weights(folder, seed=1), folder / name)


def index(weight_map):
    return file(f"{FILE}.index.json", json.dumps({"metadata": {}, "weight_map": weight_map}))


def sharded(*names, doubled=None):
    def edit(folder):
        whole = load_file(folder / FILE)
        homes = {key: names[i % len(names)] for i, key in enumerate(whole)}
        for name in names:
            own = {doubled: -whole[doubled]} if doubled else {}
            own |= {key: whole[key] for key in whole if homes[key] == name}
            (folder / name).parent.mkdir(exist_ok=True)
            save_file(own, folder / name)
        index(homes)(folder)
        (folder / FILE).unlink()

    return edit


def variant(parent, family, *edits):
    folder = shutil.copytree(tiny_checkpoint(family), parent / "variant")
    for edit in edits:
        edit(folder)
    return folder


def without(held, name):
    return {key: weight for key, weight in held.items() if key != name}


OWN_CODE = config(auto_map={"AutoModelForCausalLM": "modeling.Mine"})
SERVED = {
    "a tied config with its own head": ("llama", config(tie_word_embeddings=True)),
    "a head that differs in its last row": (
        "qwen2",
        weights(lambda w: w | {HEAD: torch.cat([w[EMBEDDING][:-1], w[EMBEDDING][:1]])}),
    ),
    "GPT-2 with its own head": (
        "gpt2",
        weights(lambda w: w | {HEAD: -w["transformer.wte.weight"]}),
    ),
    "a tied matrix saved as the head": (
        "qwen2",
        weights(lambda w: without(w, EMBEDDING) | {HEAD: w[EMBEDDING]}),
    ),
    "Mistral's layer_types": ("mistral", config(layer_types=ALTERNATING, head_dim=10)),
    "Ministral": (
        "mistral",
        config(model_type="ministral", architectures=["MinistralForCausalLM"]),
    ),
    "Qwen's layer_types": ("qwen2", config(layer_types=ALTERNATING)),
    "a window that Llama ignores": ("llama", config(sliding_window=8)),
    "FSDP's class name": ("llama", config(architectures=["FSDPLlamaForCausalLM"])),
    "Mistral under Llama's name": ("mistral", config(architectures=["LlamaForCausalLM"])),
    "model code that is not trusted": ("llama", OWN_CODE),
    "a base model": (
        "qwen2",
        config(architectures=["Qwen2Model"]),
        weights(lambda w: {key.removeprefix("model."): x for key, x in w.items()}),
    ),
    "a wrapper's prefix": ("llama", weights(lambda w: {f"model.{k}": x for k, x in w.items()})),
    "old buffers": ("llama", weights(lambda w: w | {"model.rotary_emb.inv_freq": torch.ones(5)})),
    "the trained length outside the rope": ("llama", config(original_max_position_embeddings=16)),
    "shards with other names": ("llama", sharded("a[1].safetensors", "sub/b.safetensors")),
    "a stale shard": ("llama", stale("model-9.safetensors"), sharded("model-1.safetensors")),
    "a stale index": ("llama", stale("old.safetensors"), index({UP: "old.safetensors"})),
    "a weight in two shards": ("llama", sharded("a.safetensors", "b.safetensors", doubled=UP)),
    "a file that the config names": (
        "llama",
        stale("new.safetensors"),
        config(transformers_weights="new.safetensors"),
    ),
}


@pytest.mark.parametrize("case", SERVED)
def test_logits_are_transformers(case, tmp_path):
    folder = variant(tmp_path, *SERVED[case])
    assert_is(plan_for(folder), folder)


def test_a_head_that_equals_the_embedding_stays_tied(tmp_path):
    folder = variant(tmp_path, "qwen2", weights(lambda w: w | {HEAD: w[EMBEDDING].clone()}))
    assert plan_for(folder).settings.model.spec.tied_embeddings


BIAS = "model.layers.0.self_attn.o_proj.bias"
REFUSED = {
    "model of type cohere": ("llama", config(model_type="cohere")),
    "model code of its own": ("llama", OWN_CODE),
    "is_causal": ("llama", config(is_causal=False)),
    "per_layer_config": ("mistral", config(per_layer_config={"1": {"sliding_window": 3}})),
    "configuration_files": ("llama", config(configuration_files=["config.4.0.0.json"])),
    "'linear_attention' among": ("qwen3", config(layer_types=["linear_attention"] * 4)),
    "rope_parameters for each": (
        "qwen3",
        config(rope_parameters={"full_attention": {"rope_type": "default", "rope_theta": 9.0}}),
    ),
    f"has the weight {BIAS}": ("qwen2", weights(lambda w: w | {BIAS: torch.ones(90)})),
    "and has the weight _orig_mod": (
        "llama",
        weights(lambda w: {f"_orig_mod.{key}": x for key, x in w.items()}),
    ),
    "one weight twice": ("llama", weights(lambda w: w | {UP.removeprefix("model."): -w[UP]})),
    rf"has {HEAD} as \(1, 90\)": ("qwen2", weights(lambda w: w | {HEAD: torch.ones(1, 90)})),
    "has no model.safetensors or pytorch_model.bin": ("llama", renamed("other.bin")),
    "no file of its folder": ("llama", renamed("a.safetensors"), index({UP: "../a.safetensors"})),
    "has no weight_map": ("llama", renamed("a.safetensors"), index([])),
    "cannot read .*b.safetensors": ("llama", renamed("a"), index({UP: "b.safetensors"})),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_give_the_true_reason(message, tmp_path):
    with pytest.raises(RankwiseError, match=message):
        plan_for(variant(tmp_path, *REFUSED[message]), trust=True)


def test_the_hub_gives_the_files_that_the_index_names_at_the_first_revision(tmp_path):
    folder = variant(tmp_path, "llama", stale("model-9.safetensors"), sharded("a[1].safetensors"))
    with local_hub(folder, tmp_path / "cache") as hub:
        plan = plan_for("some/model")
        assert [name for name in hub.sent if name.endswith("tensors")] == ["a[1].safetensors"]
        hub.commit(tiny_checkpoint("gpt2"))
        # As on a node that has yet to fetch it.
        shutil.rmtree(tmp_path / "cache")
        plan.settings.model.source._downloads.clear()
        assert_is(plan, folder)


def replace_file(folder):
    stale("new")(folder)
    (folder / "new").replace(folder / FILE)


def flip_one_bit(folder):
    """In place, where no sample is taken, and with the file's old times."""
    before = (folder / FILE).stat()
    with (folder / FILE).open("r+b") as opened:
        at = before.st_size - 40
        os.pwrite(opened.fileno(), bytes([os.pread(opened.fileno(), 1, at)[0] ^ 1]), at)
    os.utime(folder / FILE, ns=(before.st_atime_ns, before.st_mtime_ns))


def remove_file(folder):
    (folder / FILE).unlink()


def empty_file(folder):
    (folder / FILE).write_bytes(b"")


CHANGES = [replace_file, flip_one_bit, remove_file, empty_file]
CHANGED = f"{FILE} has changed|cannot read .*{FILE}"


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_no_live_worker_and_stops_its_successor(change, eager, tmp_path):
    folder = variant(tmp_path, "gpt2")
    plan = plan_for(folder, enforce_eager=eager)
    checksums = finished(worker := begun(plan))
    before = logits(worker)
    with open("/proc/self/maps") as maps:
        assert str(folder) not in maps.read()
    change(folder)
    assert torch.equal(logits(worker), before)
    with pytest.raises(RankwiseError, match=CHANGED):
        finished(begun(plan), checksums)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_while_loading_is_an_error(change, tmp_path):
    folder = variant(tmp_path, "llama")
    worker = begun(plan_for(folder))
    change(folder)
    with pytest.raises(RankwiseError, match=CHANGED):
        finished(worker)


def test_the_same_bytes_in_a_new_file_are_the_same_weights(tmp_path):
    folder = variant(tmp_path, "llama")
    checksums = finished(begun(plan := plan_for(folder)))
    shutil.copyfile(folder / FILE, folder / "new").replace(folder / FILE)
    assert finished(begun(plan), checksums) == checksums
