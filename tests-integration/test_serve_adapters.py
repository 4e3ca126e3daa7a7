"""LoRA adapters and embeddings through the server, with the clients that users have."""

import base64
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest
import torch

from testkit.adapters import changed, peft_logprobs, tiny_adapter
from testkit.embedders import in_old_format, reference_embeddings, with_end_token
from testkit.models import END, random_tokens, tiny_checkpoint
from testkit.servers import RANKWISE, serving

PROMPT = random_tokens(70)
TEXTS = ["a", "Zwölf Boxkämpfer", "The quick brown fox jumps over the lazy dog."]
GREEDY = {"temperature": 0, "max_tokens": 12}
KEY = "k3y"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It has a head and pooling files, so one server does both."""
    return in_old_format(with_end_token("qwen3", tmp_path_factory.mktemp("base") / "m"), "mean")


@pytest.fixture(scope="module")
def adapters(base):
    return {"a": tiny_adapter(base, 1), "org/b": tiny_adapter(base, 2, r=72, use_rslora=True)}


@pytest.fixture(scope="module")
def server(base, adapters):
    second = json.dumps({"name": "org/b", "path": str(adapters["org/b"]), "base_model_name": "x"})
    flags = ["--enable-lora", "--lora-modules", f"a={adapters['a']}", second, "--max-loras", 2]
    environment = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with serving(
        base, *flags, "--served-model-name", "base", api_key=KEY, env=environment
    ) as server:
        yield server


def scores(server, model):
    (choice,) = server.client.completions.create(
        model=model, prompt=PROMPT, echo=True, logprobs=0, max_tokens=0
    ).choices
    return choice.logprobs.token_logprobs[1:]


def load(server, name, path, **more):
    return server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **more})


def unload(server, name):
    return server.post("/v1/unload_lora_adapter", {"lora_name": name})


def test_the_model_field_chooses_the_adapter(server, base, adapters):
    names = ["base", *adapters]
    listed = [(each.id, each.parent, each.root) for each in server.client.models.list()]
    assert listed == [("base", None, str(base)), *((x, "base", str(adapters[x])) for x in adapters)]
    assert server.client.models.retrieve("org/b").parent == "base"
    alone = [scores(server, name) for name in names]
    for name, logprobs in zip(names, alone, strict=True):
        assert logprobs == pytest.approx(peft_logprobs(base, adapters.get(name), PROMPT), abs=2e-4)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda name: scores(server, name), names * 2)) == alone * 2
    with pytest.raises(openai.NotFoundError, match="/v1/models lists its adapters"):
        scores(server, "c")


def test_every_route_that_generates_takes_an_adapter(server):
    messages, client, texts = [{"role": "user", "content": "hi"}], server.client, set()
    for model in ("base", "a"):
        tokens = server.post("/tokenize", {"model": model, "messages": messages}).json()["tokens"]
        text = client.completions.create(model=model, prompt=tokens, **GREEDY).choices[0].text
        chat = client.chat.completions.create(model=model, messages=messages, **GREEDY)
        response = client.responses.create(
            model=model, input="hi", temperature=0, max_output_tokens=12
        )
        with anthropic.Anthropic(base_url=server.url, api_key=KEY) as other:
            message = other.messages.create(
                model=model, messages=messages, max_tokens=12, extra_body={"temperature": 0}
            )
        said = [chat.choices[0].message.content, response.output_text, message.content[0].text]
        assert (said, {chat.model, response.model, message.model}) == ([text] * 3, {model})
        texts.add(text)
    assert len(texts) == 2


@pytest.mark.heavy
def test_a_running_request_keeps_its_adapter_and_a_reloaded_name_starts_afresh(server, adapters):
    def complete(model, **options):
        settings = {"prompt": PROMPT, "temperature": 0, "extra_body": {"ignore_eos": True}}
        return server.client.completions.create(model=model, **settings, **options)

    expected = {name: complete(name, max_tokens=400).choices[0].text for name in adapters}
    assert load(server, "new", adapters["a"]).text.startswith("Success")
    assert "load_inplace" in load(server, "new", adapters["org/b"]).json()["error"]["message"]
    with complete("new", max_tokens=400, stream=True) as stream:
        first = next(stream).choices[0].text
        assert load(server, "new", adapters["org/b"], load_inplace=True).ok
        after = complete("new", max_tokens=400)
        assert unload(server, "new").ok
        assert first + "".join(chunk.choices[0].text for chunk in stream) == expected["a"]
    assert after.choices[0].text == expected["org/b"] != expected["a"]
    assert after.usage.prompt_tokens_details.cached_tokens == 0
    assert (unload(server, "new").status_code, server.get("/v1/models/new").status_code) == (
        404,
        404,
    )


def test_a_bad_load_changes_nothing(server, adapters):
    before = scores(server, "a")
    for message, (name, path) in {
        "DoRA": ("a", changed(adapters["a"], use_dora=True)),
        "there is no folder": ("a", "/no/such/\x00folder"),
        "base model's": ("base", adapters["a"]),
        "lora_name": ("", adapters["a"]),
    }.items():
        response = load(server, name, path, load_inplace=True)
        assert (response.status_code, message in response.text) == (400, True), response.text
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="other").post(
            "/unload_lora_adapter", body={"lora_name": "a"}, cast_to=str
        )
    assert scores(server, "a") == before


def test_embeddings_in_every_form(server, base):
    def embed(given, model="base", **options):
        answer = server.client.embeddings.create(model=model, input=given, **options)
        assert [each.index for each in answer.data] == list(range(len(answer.data)))
        return [each.embedding for each in answer.data], answer.usage

    vectors, usage = embed(TEXTS)
    expected = reference_embeddings(base, TEXTS)
    torch.testing.assert_close(torch.tensor(vectors), expected, atol=2e-5, rtol=1e-4)
    tokens = [[*text.encode(), END] for text in TEXTS]
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, tokens))
    assert embed(TEXTS, encoding_format="float")[0] == embed(tokens)[0] == vectors
    assert embed(TEXTS[1])[0] == embed(tokens[1])[0] == vectors[1:2]
    (packed,), _ = embed(TEXTS[0], encoding_format="base64")
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == vectors[0]
    short = torch.tensor(embed(TEXTS, dimensions=5)[0])
    torch.testing.assert_close(short, torch.nn.functional.normalize(expected[:, :5]))
    for extra, same in [
        ({"add_special_tokens": False}, [*b"abcd"]),
        ({"truncate_prompt_tokens": 3}, [*b"ab", END]),
        ({"truncate_prompt_tokens": 3, "truncation_side": "left"}, [*b"cd", END]),
    ]:
        assert embed("abcd", extra_body=extra) == embed(same)
    assert embed(TEXTS, "a")[0] != vectors
    assert server.is_idle()


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": []}, "input"),
        ({"input": [[1], []]}, "input"),
        ({"input": [1, "a"]}, "input"),
        ({"input": [301]}, "input"),
        ({"input": "\ud800"}, "input"),
        ({"input": "a" * 512}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"dimensions": 0}, "dimensions"),
        ({"dimensions": 91}, "dimensions"),
        ({"encoding_format": "bytes"}, "encoding_format"),
        ({"embed_dtype": "float16"}, "embed_dtype"),
        ({"messages": [{"role": "user", "content": "a"}]}, "messages"),
        ({"truncate_prompt_tokens": 513}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
    ],
)
def test_a_bad_request_for_embeddings_names_its_field(server, body, field):
    response = server.post("/v1/embeddings", {"input": "abc"} | body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


@pytest.mark.heavy
def test_langchain_embeds_more_texts_than_one_request_holds(server):
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        model="base", base_url=f"{server.url}/v1", api_key=KEY, check_embedding_ctx_length=False
    )
    assert embeddings.embed_documents(TEXTS * 400) == list(map(embeddings.embed_query, TEXTS)) * 400


@pytest.mark.heavy
def test_an_adapter_outlives_its_files_and_a_lost_worker_and_no_route_loads_another(tmp_path):
    adapter = changed(tiny_adapter(base := tiny_checkpoint("llama")))
    config = tmp_path / "config.yaml"
    config.write_text(f"lora-modules:\n  - name: a\n    path: {adapter}\n")
    with serving(base, "--config", config, "-tp", 2) as server:
        before = scores(server, "a")
        assert load(server, "b", adapter).status_code == unload(server, "a").status_code == 404
        shutil.rmtree(adapter)
        server.workers()[1].kill()
        assert scores(server, "a") == before != scores(server, server.name)
        with pytest.raises(openai.BadRequestError, match="--runner pooling"):
            server.client.embeddings.create(model=server.name, input="a")


@pytest.mark.heavy
def test_a_batch_file_takes_adapters_and_embeddings(server, base, adapters, tmp_path):
    bodies = [
        ("/v1/embeddings", {"model": "a", "input": TEXTS}),
        ("/v1/embeddings", {"input": TEXTS}),
        ("/v1/completions", {"model": "a", "prompt": "a"}),
    ]
    lines = [{"custom_id": str(i), "url": url, "body": x} for i, (url, x) in enumerate(bodies)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    command = [RANKWISE, "run-batch", "-i", "in", "-o", "out", "--model", base, "--task", "embed"]
    command += ["--lora-modules", f"a={adapters['a']}"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    *embedded, refused = (
        json.loads(x)["response"] for x in (tmp_path / "out").read_text().splitlines()
    )
    for response, (url, body) in zip(embedded, bodies, strict=False):
        assert response["body"]["data"] == server.post(url, body).json()["data"]
    assert (refused["status_code"], "only embeds" in str(refused)) == (400, True)
