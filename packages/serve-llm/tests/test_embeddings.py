"""Embeddings from Python, against sentence-transformers."""

import shutil

import pytest
import torch
import transformers

from rankwise.serve import LLM, LoRARequest, PoolingParams, RequestError, SetupError
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.adapters import AdapterReader
from rankwise.serve._frontend.model_files import find_model
from rankwise.serve._models.loaders.pooling import PoolingSpec
from testkit.adapters import tiny_adapter
from testkit.embedders import edit, in_old_format, reference_embeddings, saved_anew, with_end_token
from testkit.hub import local_hub
from testkit.models import END, SMOL, tiny_checkpoint
from testkit.quantized import gguf_sized, write_gguf

TEXTS = ["a", " Zwölf Boxkämpfer \n", "The quick brown fox jumps over the lazy dog. " * 2]
LONG = "0123456789 is longer than the model takes. " * 4


def embed(llm, texts, **options):
    results = llm.embed(texts, use_tqdm=False, **options)
    return torch.tensor([result.outputs.embedding for result in results])


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Laid out as Qwen3-Embedding is."""
    folder = tmp_path_factory.mktemp("published") / "model"
    in_old_format(with_end_token("qwen3", folder, tie_word_embeddings=True), "lasttoken")
    edit(folder, "config_sentence_transformers.json", prompts={"query": "Query: "})
    return edit(folder, "sentence_bert_config.json", max_seq_length=100, do_lower_case=False)


@pytest.fixture(scope="module")
def llm(published):
    with LLM(published, enable_lora=True, max_num_batched_tokens=40) as llm:
        yield llm


@pytest.mark.heavy
def test_the_last_token_matches_and_has_the_same_bits_alone_and_cached(llm, published):
    together = embed(llm, TEXTS)
    assert_close(together, reference_embeddings(published, TEXTS))
    assert together.equal(torch.cat([embed(llm, text) for text in TEXTS]))
    (result,) = llm.embed({"prompt_token_ids": [*TEXTS[2].encode(), END]})
    assert result.outputs.embedding == together[2].tolist()
    assert (result.num_cached_tokens, result.outputs.hidden_size) == (64, 90)


@pytest.mark.heavy
def test_a_long_text_is_refused_or_cut_before_its_end_token(llm, published):
    with pytest.raises(RequestError, match=r"at most 100 tokens.*truncate_prompt_tokens"):
        llm.embed(LONG)
    cut = embed(llm, [LONG, LONG * 99], truncate_prompt_tokens=-1)
    assert_close(cut, reference_embeddings(published, [LONG] * 2))
    assert llm.embed(LONG, truncate_prompt_tokens=3)[0].prompt_token_ids == [*b"01", END]


@pytest.mark.heavy
def test_dimensions_are_cut_and_then_normalised(llm, published):
    short = embed(llm, TEXTS, pooling_params=PoolingParams(dimensions=7))
    assert_close(
        short, reference_embeddings(published, TEXTS, truncate_dim=7, normalize_embeddings=True)
    )
    with pytest.raises(RequestError, match="dimensions must be at most 90"):
        llm.embed("a", pooling_params=PoolingParams(dimensions=91))


@pytest.mark.heavy
def test_an_adapter_changes_embeddings_as_in_sentence_transformers(llm, published, tmp_path):
    from peft import LoraConfig
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(published), device="cpu")
    torch.manual_seed(0)
    settings = {"target_modules": "all-linear", "init_lora_weights": False}
    model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", **settings))
    model.save(str(tmp_path), create_model_card=False)
    tuned = embed(llm, TEXTS, lora_request=LoRARequest("a", 1, tmp_path))
    assert_close(tuned, model.encode(TEXTS, batch_size=1, convert_to_tensor=True))
    assert not tuned.allclose(embed(llm, TEXTS), atol=0.01)
    assert find_model(str(tmp_path), EngineOptions()).pooling.mode == "last"


@pytest.mark.heavy
def test_a_newly_saved_mean_goes_through_the_chat_template_and_cannot_generate(tmp_path):
    base = with_end_token("llama", tmp_path / "base")
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
    )
    edit(base, "tokenizer_config.json", model_max_length=150)
    options = {"prompts": {"q": "Find: "}, "default_prompt_name": "q", "truncate_dim": 50}
    folder = saved_anew(base, tmp_path / "model", "mean", **options)
    with LLM(folder, pipeline_parallel_size=2, max_num_batched_tokens=40) as llm:
        ours = embed(llm, [*TEXTS, LONG], truncate_prompt_tokens=-1)
        assert_close(ours, reference_embeddings(folder, [*TEXTS, LONG]))
        with pytest.raises(RequestError, match="only embeds"):
            llm.generate("a")


def found(folder, **options):
    files = find_model(str(folder), EngineOptions(**options))
    return files.pooling, files.model.spec.has_head


def test_the_runner_and_the_files_decide_what_a_model_does(published, tmp_path):
    plain, written = tiny_checkpoint("llama"), PoolingSpec(max_tokens=100)
    assert found(published) == (written, True)
    assert found(published, runner="pooling") == (written, False)
    assert "--runner generate" in found(published, runner="generate")[0]
    assert "use --runner pooling" in found(plain)[0]
    assert found(plain, runner="pooling") == (PoolingSpec(), False)
    overrides = {"pooling_type": "MEAN", "use_activation": False, "dimensions": 9}
    spec = PoolingSpec(mode="mean", normalises=False, dimensions=9)
    assert found(plain, pooler_config=overrides) == (spec, True)
    bare = shutil.copytree(plain, tmp_path / "bare")
    transformers.AutoModel.from_pretrained(plain).save_pretrained(bare)
    assert found(bare) == (PoolingSpec(), False)
    with local_hub(published, tmp_path / "cache"):
        assert found("some/model") == (written, True)


def test_a_gguf_file_says_how_it_pools():
    def pooled(number):
        return write_gguf(gguf_sized("qwen3"), settings={"qwen3.pooling_type": number})[0]

    assert found(pooled(1))[0] == PoolingSpec(mode="mean")
    with pytest.raises(SetupError, match="pooling mode 'cls'"):
        found(pooled(2), runner="pooling")


def file(name, **fields):
    return lambda folder: edit(folder, name, **fields)


REFUSED = {
    "a Dense module": lambda folder: in_old_format(folder, "mean", ["Dense", "Normalize"]),
    "pooling mode 'cls'": lambda folder: in_old_format(folder, "cls"),
    "'weightedmean'": file("1_Pooling/config.json", pooling_mode="weightedmean"),
    "'lasttoken and mean'": file("1_Pooling/config.json", pooling_mode_mean_tokens=True),
    "include_prompt": lambda folder: edit(
        edit(folder, "1_Pooling/config.json", pooling_mode="mean", include_prompt=False),
        "config_sentence_transformers.json",
        default_prompt_name="query",
    ),
    "do_lower_case": file("sentence_bert_config.json", do_lower_case=True),
    "processing_kwargs": file("sentence_bert_config.json", processing_kwargs={"text": {"a": 1}}),
    "a CrossEncoder": file("config_sentence_transformers.json", model_type="CrossEncoder"),
    "token_embeddings": file("2_Normalize/config.json", module_input_name="token_embeddings"),
    "bidirectional": file("config.json", architectures=["Qwen3BidirectionalModel"]),
    "code of its own": file("config.json", auto_map={"AutoModel": "own.Model"}),
    "not valid.*max_tokens": file("sentence_bert_config.json", max_seq_length="long"),
    "not valid.*'other'": file("config_sentence_transformers.json", default_prompt_name="other"),
    "cannot read .*1_Pooling": lambda folder: shutil.rmtree(folder / "1_Pooling"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_change_the_embedding_is_refused_by_name(message, published, tmp_path):
    REFUSED[message](folder := shutil.copytree(published, tmp_path / "model"))
    with pytest.raises(SetupError, match=message):
        found(folder, runner="pooling")


def test_a_model_that_can_generate_still_does_if_its_pooling_is_refused(published, tmp_path):
    REFUSED["a Dense module"](folder := shutil.copytree(published, tmp_path / "model"))
    for architecture in ("Qwen3ForCausalLM", "Qwen3Model"):
        why_not, has_head = found(edit(folder, "config.json", architectures=[architecture]))
        assert ("a Dense module" in why_not, has_head) == (True, True)


def test_an_adapter_that_pools_in_another_way_is_refused(published):
    files = find_model(str(published), EngineOptions())
    reader = AdapterReader(files.model, EngineOptions(), 64, files.pooling)
    shutil.copy(published / "config.json", folder := tiny_adapter(tiny_checkpoint("qwen3")))
    assert reader.read(str(in_old_format(folder, "lasttoken"))).weights
    with pytest.raises(SetupError, match=r"mode 'mean'.*model has 'last'.*as the model"):
        reader.read(str(in_old_format(folder, "mean")))


@pytest.mark.parametrize(
    "config", [{"pooling_type": "CLS"}, {"normalize": "no"}, {"dimensions": 91}, {"softmax": True}]
)
def test_a_bad_pooler_config_is_named(config, published):
    with pytest.raises(SetupError, match=f"{next(iter(config))}'? in --pooler-config"):
        found(published, pooler_config=config)


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["mean", "lasttoken"])
def test_layout_and_chunks_change_no_bit_up_to_the_whole_context(mode, tmp_path):
    folder = in_old_format(with_end_token("llama", tmp_path / "model"), mode, more=())
    edit(folder, "config_sentence_transformers.json", prompts={"q": "Q: "}, default_prompt_name="q")
    texts = [*TEXTS, "x" * 508]
    with LLM(folder, task="embed") as llm:
        alone = torch.cat([embed(llm, text) for text in texts])
    assert_close(alone, reference_embeddings(folder, texts))
    with LLM(
        folder, tensor_parallel_size=2, pipeline_parallel_size=2, max_num_batched_tokens=23
    ) as llm:
        assert embed(llm, texts * 2).equal(torch.cat([alone, alone]))


@pytest.mark.heavy
def test_a_published_decoder_matches_sentence_transformers(tmp_path):
    folder = saved_anew(SMOL, tmp_path, "lasttoken")
    with LLM(folder, tensor_parallel_size=2) as llm:
        assert_close(embed(llm, TEXTS), reference_embeddings(folder, TEXTS))
