"""The real command, with a line and a file written for vLLM."""

import importlib.metadata
import os
import re

import pytest

from testkit import processes
from testkit.models import tiny_checkpoint
from testkit.servers import RANKWISE, serving


def test_a_line_and_a_file_written_for_vllm(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_bytes(
        b"\xef\xbb\xbfmax_model_len: 0.2k\r\nswap-space: 4\r\nport: 1\r\n"
        b"override-generation-config:\r\n  temperature: 0\r\n  presence_penalty: 2\r\n"
        b"  max_new_tokens: 70\r\n"
    )
    flags = "--served_model_name a b --kv-cache-memory-bytes=1M --block-size 16 --no-enable-lora"
    with serving(
        tiny_checkpoint("llama"), "--config", config, *flags.split(), api_key="0123"
    ) as server:
        models = server.get("/v1/models").json()["data"]
        assert [(each["id"], each["max_model_len"]) for each in models] == [("a", 200), ("b", 200)]

        def text(**options):
            options = {"max_tokens": 60, "extra_body": {"ignore_eos": True}, **options}
            return (
                server.client.completions.create(model="b", prompt="Hi", **options).choices[0].text
            )

        assert text() == text(temperature=0, presence_penalty=2) != text(presence_penalty=0)
        capped = server.complete("Hi", max_tokens=5000, extra_body={"ignore_eos": True})
        assert capped.usage.completion_tokens == 70
        unlimited = server.complete([1] * 150, max_tokens=None, extra_body={"ignore_eos": True})
        assert unlimited.usage.completion_tokens == 50
        assert re.findall(r"WARNING (\S+) is ignored", server.log) == [
            "--swap-space",
            "--block-size",
        ]


def test_help_has_whole_flag_names_in_a_narrow_terminal():
    result = processes.run([RANKWISE, "serve", "-h"], env=os.environ | {"COLUMNS": "30"})
    assert "--exclude-tools-when-tool-choice-none\n" in result.stdout
    assert "--enable-chunked-prefill / --no-enable-chunked-prefill\n" in result.stdout


@pytest.mark.heavy
@pytest.mark.parametrize("flag", ["--version", "-v"])
def test_version(flag):
    assert (
        processes.run([RANKWISE, flag]).stdout == importlib.metadata.version("rankwise-comm") + "\n"
    )


@pytest.mark.heavy
@pytest.mark.parametrize("more", [[], ["--disable-frontend-multiprocessing"]])
def test_an_automatic_context_is_what_the_cache_holds(more):
    flags = ["--max-model-len", "auto", "--kv-cache-memory-bytes", "200K", *more]
    with serving(tiny_checkpoint("llama"), *flags) as server:
        length = server.get("/v1/models").json()["data"][0]["max_model_len"]
        assert length == 96  # a block takes 63 KiB
        answer = server.complete([1] * 6, max_tokens=90, extra_body={"ignore_eos": True})
        assert answer.usage.total_tokens == length
        assert server.post("/v1/completions", {"prompt": [1] * length}).status_code == 400
