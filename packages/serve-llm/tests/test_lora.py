"""LoRA adapters from Python, against PEFT."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file

from rankwise.serve import LLM, LoRARequest, RequestError, SamplingParams, SetupError
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.adapters import Adapter, LoadedAdapters
from rankwise.serve._frontend.model_files import find_model
from rankwise.serve._models.loaders.adapter import read_adapter
from rankwise.serve._models.loaders.source import find_adapter
from testkit.adapters import changed, peft_logprobs, tiny_adapter
from testkit.hub import local_hub
from testkit.models import random_tokens, tiny_checkpoint
from testkit.quantized import gguf_sized, write_gguf

PROMPT = random_tokens(70)
SCORED = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=0)
KINDS = {
    "plain": {},
    "patterns": {
        "rank_pattern": {"k_proj": 7, r"^model.layers.2.mlp.\w+": 2, "proj": 9},
        "alpha_pattern": {"layers.1.self_attn.o_proj": 30, "up_proj": 0.5},
    },
    "rsLoRA": {"use_rslora": True, "r": 9, "lora_alpha": 5},
    "some layers": {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [0, 3]},
    "by a pattern": {"target_modules": r".*\.(q|gate)_proj", "exclude_modules": r".*\.1\..*"},
}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base():
    return tiny_checkpoint("llama")


@pytest.fixture(scope="module")
def adapters(base):
    return {kind: tiny_adapter(base, i, **config) for i, (kind, config) in enumerate(KINDS.items())}


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base, enable_lora=True, max_loras=2, max_lora_rank=9, tensor_parallel_size=2) as llm:
        yield llm


@functools.cache
def model_of(folder):
    return find_model(str(folder), EngineOptions(trust_remote_code=True)).model


def scores(llm, folders, params=SCORED):
    """For each adapter, all tokens and their logprobs. Every adapter has the same name and id."""
    requests = [each and LoRARequest("name", 1, each) for each in folders]
    results = llm.generate([PROMPT] * len(folders), params, lora_request=requests, use_tqdm=False)
    assert [result.lora_request for result in results] == requests
    found = []
    for result in results:
        tokens = PROMPT + result.outputs[0].token_ids
        tops = result.prompt_logprobs[1:] + result.outputs[0].logprobs
        found.append((tokens, [top[t].logprob for t, top in zip(tokens[1:], tops, strict=True)]))
    return found


def assert_as_peft(base, adapter, scored):
    tokens, logprobs = scored
    assert logprobs == pytest.approx(peft_logprobs(base, adapter, tokens), abs=2e-4)
    assert adapter is None or logprobs != pytest.approx(peft_logprobs(base, None, tokens), abs=0.02)


def test_a_batch_on_more_adapters_than_slots_matches_peft_and_each_request_alone(
    llm, base, adapters
):
    folders = [*adapters.values(), None]
    together = scores(llm, folders)
    for folder, scored in zip(folders, together, strict=True):
        assert_as_peft(base, folder, scored)
        assert scores(llm, [folder]) == [scored]


def test_weights_that_the_config_leaves_out_are_not_used(llm, base, adapters, caplog):
    folder = changed(adapters["plain"], target_modules=["o_proj"], layers_to_transform=2)
    assert_as_peft(base, folder, *scores(llm, [folder]))
    assert "which its config doesn't target" in caplog.text


def test_adapters_share_no_cached_blocks_and_new_files_are_noticed(llm, adapters, tmp_path):
    def run(folder, **options):
        request = folder and LoRARequest("name", 1, folder, **options)
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
        (result,) = llm.generate(PROMPT[::-1], params, lora_request=request, use_tqdm=False)
        return result.num_cached_tokens, result.outputs[0].cumulative_logprob

    folder = shutil.copytree(adapters["plain"], tmp_path / "adapter")
    firsts = [run(each) for each in (None, folder, adapters["rsLoRA"])]
    assert [cached for cached, _ in firsts] == [0, 0, 0]
    assert [run(None), run(folder)] == [(64, logprob) for _, logprob in firsts[:2]]
    assert run(folder, load_inplace=True) == firsts[1]
    shutil.copytree(adapters["rsLoRA"], folder, dirs_exist_ok=True)
    assert run(folder) == firsts[2]
    shutil.rmtree(folder)
    assert run(folder) == (64, firsts[2][1])


def test_only_so_many_adapters_stay_in_memory(llm, adapters, monkeypatch):
    loaded, sizes = llm._service.adapters, []
    send = loaded._send
    monkeypatch.setattr(loaded, "_send", lambda x: (sizes.append(len(loaded._ids)), send(x)))
    folders = [changed(adapters["plain"], lora_alpha=1 + i % 2) for i in range(12)]
    with pytest.raises(RequestError, match="there is no folder"):
        scores(llm, [*folders, "/no/such/adapter"])
    assert sizes == []
    results = scores(llm, folders)
    assert results == results[:2] * 6
    assert results[0] != results[1]
    assert max(sizes) == 8


def test_chat_takes_an_adapter_and_bad_requests_are_named(llm, base, adapters):
    request, params = LoRARequest("a", 1, adapters["plain"]), SamplingParams(temperature=0)
    (chat,) = llm.chat([{"role": "user", "content": "hi"}], params, lora_request=request)
    tuned, plain = llm.generate([chat.prompt_token_ids] * 2, params, lora_request=[request, None])
    assert chat.outputs == tuned.outputs != plain.outputs
    for message, given in {
        "got 2 lora_request for 1 prompts": [request] * 2,
        "must be rankwise.serve's LoRARequest": object(),
        r"rank 10, and the limit is 9.*--max-lora-rank": LoRARequest(
            "b", 2, tiny_adapter(base, r=10)
        ),
        "has no adapter_config.json": LoRARequest("c", 3, base),
    }.items():
        with pytest.raises(RequestError, match=message):
            llm.generate("a", lora_request=given)


def test_an_adapter_unloaded_before_its_request_starts_comes_back_under_a_new_id():
    sent, adapter = [], Adapter("path", {})
    loaded = LoadedAdapters(lambda command: sent.append((type(command).__name__, command.id)))
    loaded.load(adapter)
    loaded.unload(adapter)
    with loaded.ids([adapter]) as ids:
        sent.append(("request", ids[adapter]))
    assert sent[2:] == [("LoadAdapter", 1), ("request", 1), ("UnloadAdapter", 1)]


def adding(key):
    return {"weights": lambda weights: weights | {key: torch.ones(4, 90)}}


REFUSED = {
    "DoRA": {"use_dora": True},
    r"biases \(bias\)": {"bias": "lora_only"},
    "lora_bias": {"lora_bias": True},
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "trainable tokens": {"trainable_token_indices": [0]},
    "target_parameters": {"target_parameters": ["mlp.experts.down_proj"]},
    "aLoRA": {"alora_invocation_tokens": [1]},
    "layer_replication": {"layer_replication": [[0, 2], [1, 4]]},
    "'pissa_niter_4'.*conversion": {"init_lora_weights": "pissa_niter_4"},
    "'olora'": {"init_lora_weights": "olora"},
    "peft_type 'IA3'": {"peft_type": "IA3"},
    "task_type 'SEQ_CLS'": {"task_type": "SEQ_CLS"},
    "sets 'use_magic'": {"use_magic": True},
    r"not a valid config.*\$\.r": {"r": "4"},
    "not a valid config.*unterminated": {"rank_pattern": {"(": 2}},
    "not a valid config.*null.*lora_alpha": {"lora_alpha": None},
    "rank below 1": {"r": 0},
    "lora_alpha .* not finite": {"lora_alpha": float("nan")},
    "a rank of 5 need": {"r": 5},
    "no weights for the modules": {"target_modules": ["other"]},
    "embeddings or lm_head": adding("base_model.model.lm_head.lora_A.weight"),
    "embed_tokens.*embeddings": adding("base_model.model.model.embed_tokens.lora_embedding_A"),
    "experts": adding("base_model.model.model.layers.0.mlp.experts.lora_A.weight"),
    "only lora_A and lora_B": adding(f"{Q}.lora_magnitude_vector"),
    "no place for": adding(Q.replace(".0.", ".4.") + ".lora_A.weight"),
    "lacks .*lora_B": {"weights": lambda w: {k: w[k] for k in w if k != f"{Q}.lora_B.weight"}},
    "values .* not finite": {"weights": lambda w: {k: x / 0 for k, x in w.items()}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_change_the_answer_is_refused_by_name(message, base, adapters):
    with pytest.raises(SetupError, match=message):
        read_adapter(changed(adapters["plain"], **REFUSED[message]), model_of(base))


def test_an_adapter_for_another_model_or_a_damaged_one_is_refused(base, adapters):
    with pytest.raises(SetupError, match="check that it was trained on this model"):
        read_adapter(adapters["plain"], model_of(tiny_checkpoint("qwen3")))
    path = changed(adapters["plain"]) / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SetupError, match=r"cannot read .*safetensors"):
        read_adapter(path.parent, model_of(base))


def test_the_forms_that_adapters_are_saved_in_give_the_same_bits(llm, adapters):
    plain = adapters["plain"]
    pickled = changed(plain)
    torch.save(load_file(plain / "adapter_model.safetensors"), pickled / "adapter_model.bin")
    (pickled / "adapter_model.safetensors").unlink()

    def renamed(old, new):
        return changed(plain, lambda w: {key.replace(old, new): x for key, x in w.items()})

    harmless = changed(plain, future_option=None, lora_dropout=0.5, init_lora_weights="gaussian")
    others = [renamed(".weight", ".default.weight"), renamed("base_model.model.", "")]
    first, *rest = scores(llm, [plain, pickled, harmless, *others])
    assert rest == [first] * 4


@pytest.mark.heavy
def test_a_trainers_checkpoint_serves_on_its_base_with_its_own_tokenizer(llm, base, tmp_path):
    adapter = tiny_adapter(base, r=70)
    folder = shutil.copytree(adapter, tmp_path / "checkpoint-10")
    shutil.copytree(adapter, tmp_path / "checkpoint-9")
    for path in base.glob("tokenizer*"):
        shutil.copy(path, folder)
    (folder / "chat_template.jinja").write_text("tuned {{ messages[0].content }}")
    with pytest.raises(SetupError, match=r"name one, such as .*checkpoint-10"):
        find_model(str(tmp_path), EngineOptions())
    with LLM(folder, max_loras=0) as tuned:  # which counts only with enable_lora
        assert_as_peft(base, adapter, *scores(tuned, [None]))
        assert tuned.chat([{"role": "user", "content": "hi"}])[0].prompt == "tuned hi"
        with pytest.raises(RequestError, match="enable_lora"):
            scores(tuned, [adapter])


def test_an_adapter_finds_its_base_as_in_transformers(base, adapters, tmp_path, caplog):
    def found(name):
        files = find_model(str(name), EngineOptions())
        return files.model.source.name, files.tokenizer.name, files.adapter

    assert found(adapters["plain"]) == (str(base), str(base), adapters["plain"])
    shutil.copy(base / "config.json", with_config := changed(adapters["plain"]))
    assert found(with_config)[0] == str(base)
    assert "is not read, but its base model's" in caplog.text
    moved = changed(adapters["plain"], base_model_name_or_path="/no/such/base")
    with pytest.raises(SetupError, match=r"adapter for /no/such/base.*--lora-modules"):
        found(moved)
    shutil.copytree(base, moved, dirs_exist_ok=True)
    assert found(moved) == (str(moved), str(moved), moved)
    shutil.copy(adapters["plain"] / "adapter_config.json", moved)
    with local_hub(moved, tmp_path) as hub:
        source, _, adapter = found("some/adapter")
        assert (source, adapter) == (str(base), find_adapter("some/adapter", None, None))
        assert [name for name in hub.sent if "tensors" in name] == ["adapter_model.safetensors"]


def test_internlm2s_fused_rows_are_split_by_kv_head(base, adapters):
    """PEFT can't load it, so its wqkv is built from a Llama's parts, as the checkpoint's is."""
    torch.manual_seed(0)
    a, parts = torch.randn(4, 90), [torch.randn(rows, 4) for rows in (90, 30, 30)]
    fused = torch.cat([part.unflatten(0, (3, -1)) for part in parts], 1).flatten(0, 1)
    name = "base_model.model.model.layers.1.attention.wqkv"
    weights = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": fused}
    folder = changed(adapters["plain"], lambda _: weights, target_modules=[name[17:]])
    read = read_adapter(folder, model_of(tiny_checkpoint("internlm2")))[1]
    for role, b in zip(("query", "key", "value"), parts, strict=True):
        assert (read[role].a.equal(a), read[role].b.equal(b), read[role].scale) == (True, True, 2)


def test_the_gguf_file_of_a_gemma3_takes_an_adapter_of_the_multimodal_class():
    plain = tiny_adapter(base := gguf_sized("gemma3_text"))
    wrapped = changed(
        plain, lambda w: {k.replace(".layers.", ".language_model.layers."): w[k] for k in w}
    )
    model = model_of(write_gguf(base)[0])
    ours, expected = (read_adapter(each, model)[5]["down"] for each in (wrapped, plain))
    assert (ours.a.equal(expected.a), ours.b.equal(expected.b)) == (True, True)


ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", {"fan_in_fan_out": True}),
        ("phi3", {}),
        ("gemma3_text", {}),
        ("olmo2", {}),
        ("granitemoe", ATTENTION),
    ],
)
def test_other_families_match_peft(family, config):
    adapter = tiny_adapter(base := tiny_checkpoint(family), **config)
    with LLM(base, enable_lora=True, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        assert_as_peft(base, adapter, *scores(llm, [adapter]))


@pytest.mark.heavy
def test_an_adapter_fits_the_gguf_file_of_its_base_though_that_permutes_rows():
    adapter = tiny_adapter(base := gguf_sized("llama"))
    with LLM(write_gguf(base)[0], enable_lora=True, dtype="float32") as llm:
        assert_as_peft(base, adapter, *scores(llm, [adapter]))


@pytest.mark.heavy
@pytest.mark.parametrize("quantization", [None, "q8_0"])
def test_the_layout_changes_no_bit(quantization):
    base = tiny_checkpoint("llama", hidden_size=288, intermediate_size=320)
    folders = [None, *(tiny_adapter(base, i, **config) for i, config in enumerate(KINDS.values()))]
    start = functools.partial(LLM, base, enable_lora=True, quantization=quantization)
    with start() as llm:
        alone = [scores(llm, [folder])[0] for folder in folders]
    assert len({str(each) for each in alone}) == len(folders)
    tokens, logprobs = alone[1]
    assert logprobs == pytest.approx(peft_logprobs(base, folders[1], tokens), abs=0.6)
    layout = {"tensor_parallel_size": 3, "pipeline_parallel_size": 2, "max_num_batched_tokens": 50}
    with start(max_loras=3, **layout) as llm:
        assert scores(llm, folders) == alone
