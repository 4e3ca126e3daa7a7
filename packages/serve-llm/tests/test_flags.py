"""Command lines and config files as vLLM's users write them, up to the options that they make."""

import collections
import logging
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from rankwise.comm import SetupError
from rankwise.serve import _log
from rankwise.serve._api.options import ListenerOptions
from rankwise.serve._cli import generate
from rankwise.serve._cli.commands import ModelArgument
from rankwise.serve._cli.flags import with_engine_flags
from rankwise.serve._cli.server_flags import SERVER_FLAGS, api_options, listener_options
from rankwise.serve._cli.vllm_command import rewrite
from rankwise.serve._config import EngineOptions, engine_options
from rankwise.serve._vllm_flags import outcomes, table
from rankwise.serve._vllm_flags.outcomes import VLLM_FLAGS

SECRET = "s3cr3t"


@with_engine_flags(SERVER_FLAGS)
def _serve(engine: EngineOptions, model: ModelArgument, **flags):
    """`serve`, up to where it would listen."""
    if model == SECRET:
        raise SetupError(f"{model} is not a folder")
    _made.append(
        SimpleNamespace(
            engine=engine,
            api=api_options(model, flags),
            listener=listener_options(flags),
            flags=flags,
            level=logging.getLogger("rankwise").level,
        )
    )


def _command(function):
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=function.command_class)(function)
    return app


_made, APP = [], _command(_serve)
PARAMETERS = typer.main.get_command(APP).params


@pytest.fixture(autouse=True)
def _clean(monkeypatch):
    for name in ("RANKWISE_API_KEY", "VLLM_API_KEY", "VLLM_LOGGING_LEVEL"):
        monkeypatch.delenv(name, raising=False)
    # The command sets up the log of its process, which other tests share.
    monkeypatch.setattr(_log, "_handler", None)
    monkeypatch.setattr(logging.root, "handlers", logging.root.handlers)
    level = logging.getLogger("rankwise").level
    yield
    logging.getLogger("rankwise").setLevel(level)


def options(line):
    result = CliRunner().invoke(APP, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    made = _made.pop()
    made.log = result.output
    return made


def error(line):
    result = CliRunner().invoke(APP, shlex.split(line))
    assert result.exit_code != 0
    assert isinstance(result.exception, SystemExit | SetupError), result.exc_info
    message = result.output + str(result.exception)
    assert SECRET not in message
    return message


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config {path}"

    return save


def test_the_table_gives_each_of_vllms_flags_one_outcome():
    theirs = Path(__file__).with_name("vllm-0.36-flags.txt").read_text().split()
    ours = {*(f"--{name}" for name in VLLM_FLAGS), *table.SHORT, "-tp", "-pp"}
    assert len(theirs) > 300
    assert set(theirs) - ours == set()
    counts = collections.Counter(name for row in outcomes._ROWS for name, _ in outcomes._row(*row))
    assert max(counts.values()) == 1
    assert set(table.SHORT.values()) <= set(VLLM_FLAGS)


def test_each_flag_has_the_outcome_that_the_table_gives():
    own = {name for each in PARAMETERS for name in each.opts}
    for name, flag in VLLM_FLAGS.items():
        is_unfolded = name in ("structured-outputs-config", "rope-scaling", *outcomes._RUNNERS)
        value = "{}" if is_unfolded else "32"
        words = ["m", f"--{name}", *([] if flag.arity == "switch" else [value])]
        assert flag.outcome == "done" or f"--{name}" not in own
        if flag.outcome == "lacking":
            with pytest.raises(SetupError, match=f"^--{name} is not supported: Rankwise lacks"):
                rewrite(words, PARAMETERS)
        elif name not in ("model", "config"):
            warnings = rewrite(words, PARAMETERS).warnings
            assert len(warnings) == (flag.outcome == "meaningless"), name


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name a b --api-key k1 k2",
        "m --served_model_name=a --served-model-name b --api-key k1 --api_key=k2",
        "--served-model-name a b --api-key k1 k2 --model m",
        "--served-model-name a --served-model-name b m --api-key k1 --api-key k2",
        "--served-model-name a --served-model-name b --api-key k1 --api-key k2 m",
        "--api-key k1 k2 --served-model a b -- m",
    ],
)
def test_lists_and_the_model_can_be_anywhere(line):
    api = options(line).api
    assert (api.root, api.names, api.api_keys) == ("m", ["a", "b"], ["k1", "k2"])


@pytest.mark.parametrize(
    ("flags", "engine"),
    [
        ("--max-model-len 4k", {"max_model_len": 4000}),
        ("--max_model_len=4K", {"max_model_len": 4096}),
        ("--max-model-len 32.3k", {"max_model_len": 32300}),
        ("--max-model-len auto", {"max_model_len": -1}),
        ("--max-model-len -1", {"max_model_len": -1}),
        ("--kv-cache-memory 1G", {"kv_cache_memory_bytes": 2**30}),
        ("--max-num-batched-tokens 1m", {"max_num_batched_tokens": 10**6}),
        ("-tp 2 -pp=3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("--no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--enable-chunked-prefill=False", {"enable_chunked_prefill": False}),
        ("--device-memory-utilization .5", {"gpu_memory_utilization": 0.5}),
        ("--distributed-executor-backend uni", {"distributed_executor_backend": "mp"}),
        ("-dp 2 -dpb ray", {"data_parallel_size": 2, "distributed_executor_backend": "ray"}),
        ("-dp 2 -dpb mp", {"data_parallel_size": 2}),
        ("-dp 1 --data-parallel-backend ray", {}),
        ("--rope-theta 1e6", {"hf_overrides": {"rope_theta": 1e6}}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        (
            "--hf_overrides.a_b.c=2 --hf-overrides '{\"x\": [1]}' --hf-overrides.x+ 2,y",
            {"hf_overrides": {"x": [1, 2, "y"], "a_b": {"c": 2}}},
        ),
        ("--hf-token --reasoning-parser '' --no-enable-lora -dp 1 -n1 -q None", {}),
        ("--kv-cache-dtype auto --cpu-offload-gb 0.0 --task auto --block-size 32", {}),
        ("-ep", {"enable_expert_parallel": True}),
        ("--enable-expert-parallel --no-enable-expert-parallel", {}),
        (
            "--enable-lora --max-loras 2 --max-lora-rank 8",
            {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8},
        ),
        ("--max-loras 0 --max-lora-rank 1024", {"max_loras": 0, "max_lora_rank": 1024}),
        ("--task generate --convert none --pooler-config none", {"runner": "generate"}),
        ("--task embed", {"runner": "pooling"}),
        ("--runner pooling --convert embed", {"runner": "pooling"}),
        ("--pooler-config.pooling_type MEAN", {"pooler_config": {"pooling_type": "MEAN"}}),
        ("--override-pooler-config.normalize false", {"pooler_config": {"normalize": False}}),
        ("--kv-cache-dtype bfloat16 --dtype bfloat16", {"dtype": "bfloat16"}),
        ("--enable-prompt-tokens-details --enable-request-id-headers", {}),
    ],
)
def test_engine_flags(flags, engine):
    made = options(f"m {flags}")
    assert (made.engine, made.log) == (EngineOptions(**engine), "")


def test_each_flag_without_meaning_gets_one_warning():
    made = options(
        "m --swap-space 4 --swap_space 8 --block-size 16 --load-format runai_streamer -O3 "
        "-cc.mode 3 -cc.x=y --tool-call-parser hermes --no-enable-log-requests --max-logprobs 99"
    )
    names = "swap-space block-size load-format optimization-level compilation-config"
    names += " tool-call-parser enable-log-requests max-logprobs"
    assert len(made.log.splitlines()) == len(names.split())
    assert all(f"WARNING --{name} is ignored" in made.log for name in names.split())
    assert made.engine == EngineOptions()
    assert (made.api.tool_call_parser, made.api.logs_requests) == (None, True)


def test_server_flags_reach_their_options():
    made = options(
        'm --allowed-origins \'["https://a", "https://b"]\' --allowed-methods GET POST '
        "--allowed-headers '[]' --allow-credentials --ssl-keyfile k --ssl-certfile c "
        "--ssl-cert-reqs 2 --root-path /llm --strict-requests --disable-log-requests "
        "--disable-log-stats --disable-access-log-for-endpoints /health,/metrics "
        "--default-chat-template-kwargs.enable_thinking false --max-num-queued-reqs 9"
    )
    assert made.listener == ListenerOptions(
        allowed_origins=("https://a", "https://b"),
        allowed_methods=("GET", "POST"),
        allowed_headers=(),
        allow_credentials=True,
        ssl_keyfile="k",
        ssl_certfile="c",
        ssl_cert_reqs=2,
        root_path="/llm",
    )
    api = made.api
    assert (api.strict_requests, api.logs_requests, api.logs_stats) == (True, False, False)
    assert (api.unlogged_paths, api.max_queued_seqs) == (("/health", "/metrics"), 9)
    assert api.default_chat_template_kwargs == {"enable_thinking": False}
    assert options("m").listener == ListenerOptions()


def test_adapters_are_named_in_any_of_vllms_forms(saved):
    for line in (
        """m --lora-modules a=x=1 '{"name": "b", "path": "y", "base_model_name": "m"}'""",
        """--lora-modules '["a=x=1", {"name": "b", "path": "y"}]' m""",
        "m " + saved("lora-modules:\n  - a=x=1\n  - {name: b, path: y}"),
    ):
        assert options(line).api.lora_modules == {"a": "x=1", "b": "y"}
    assert engine_options({"lora_modules": None}) == engine_options({"lora_modules": []})


def test_the_environment_gives_the_key_and_level_that_no_flag_does(monkeypatch):
    assert options("m").level == logging.INFO
    monkeypatch.setenv("VLLM_API_KEY", "one key")
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")
    assert (options("m").api.api_keys, options("m").level) == (["one key"], logging.ERROR)
    made = options("m --api-key -k --uvicorn-log-level trace")
    assert (made.api.api_keys, made.level) == (["-k"], logging.DEBUG)
    assert options("m --uvicorn-log-level debug --log-level warning").level == logging.WARNING


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-model-length 4", "did you mean --max-model-len?"),
        ("m --prot 4", "did you mean --port?"),
        (f"m --api-kye={SECRET}", "did you mean --api-key?"),
        ("m --enable-teleport", "'--enable-teleport' is unknown\n"),
        ("m --grpc --kv-cache-dtype fp8", "sockets; leave it out\n--kv-cache-dtype is not"),
        ("m --enable-lora --max-lora-rank 513", "at most 512"),
        ("m --lora-modules a", "takes NAME=PATH"),
        ("m --lora-modules a=b a=c", "two adapters named 'a'"),
        ("m --lora-modules m=b", "is the model's name"),
        ("m --enable-lora --max-loras 0", "at least 1"),
        ("m --enable-lora --lora-target-modules q_proj", "applies all of an adapter"),
        ("m --lora-modules a=b --lora-target-modules q_proj", "applies all of an adapter"),
        ("m --task classify", "only generates and embeds"),
        ("m --runner generate --convert embed", "--runner and --convert contradict"),
        ("m --kv-cache-dtype fp8", "leave it out, or give auto\n"),
        ("m --middleware my.Auth", "--middleware is not supported"),
        ("m --structured-outputs-config.disable_any_whitespace true", "options for grammars"),
        ("m --max-model-len 4kb", "must be a size"),
        ("m --max-model-len -2", "at least 1"),
        ("m --hf-overrides {a:1}", "not valid JSON"),
        ("m --hf-overrides [1]", "must be an object"),
        ("m --hf-overrides " + '\'{"a":' + "[" * 99 + "]" * 99 + "}'", "nested more than"),
        ("m --allowed-origins [1]", "list of strings"),
        ("m --log-level loud", "--log-level must be"),
        ("m --model other", "given twice"),
        ("m --enable-auto-tool-choice", "give both"),
        ("m --api-key --port 1", "--api-key needs a value"),
        ("m --api-key ''", "--api-key is empty"),
        (f"m --api-key=k {SECRET}", "belong to no flag"),
        (f"m --api-key k -{SECRET}", "write --api-key=KEY"),
        (f"m --hf-token '{SECRET} '", "has a space"),
        (f"--api-key k {SECRET}", "MODEL is the last word after --api-key"),
        (f"--api-key {SECRET} m --served-model-name a b", "can't be told from the values of"),
        (f"--api-key k1 k2 {SECRET}", "put it first, or give --model"),
        (f"m '--api-key {SECRET}'", "'--api-key' and its value are one word"),
        ("m --rope-theta 1 --hf-overrides.rope_theta 2", "differ about it"),
        ("--port 1", "Missing argument"),
    ],
)
def test_errors_name_the_cause_and_never_a_key(line, message):
    assert message in error(line)


def test_generate_takes_the_same_syntax():
    parameters = typer.main.get_command(_command(generate)).params
    line = rewrite(shlex.split("--model m --max_tokens 3 --swap-space 1 -- -h"), parameters)
    assert (line.words, len(line.warnings)) == (["--max-tokens=3", "--", "m", "-h"], 1)
    with pytest.raises(SetupError, match="--api-key is only for `rankwise serve`"):
        rewrite(shlex.split("m text --api-key k"), parameters)


CONFIG = """\
# The team's server
model: org/m
port: 9000  # not the default
api-key: 0123
served_model_name:
  - no
  - 1.10
max_model_len: 4K
enable-prefix-caching: false
enforce-eager: True
quantization: null
revision:
allowed-origins: ["https://é.example"]
allowed-methods: []
hf-overrides:
  rope_theta: 1e6
  rope_scaling: {rope_type: linear, factor: 2.0}
  name: "12"
default-chat-template-kwargs: '{"a": true}'
"""
SAVED_AS = {
    "clean": CONFIG,
    "on Windows": "\ufeff" + CONFIG.replace("\n", "\r\n"),
    "by PowerShell": CONFIG.encode("utf-16"),
    "with tabs after colons": CONFIG.replace(": ", ":\t").replace("\n", "\t\n"),
    "as a document": f"---\n\n{CONFIG}...",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_config_file_as_people_save_it(form, saved):
    made = options(saved(SAVED_AS[form]))
    assert (made.api.root, made.flags["port"], made.log) == ("org/m", 9000, "")
    assert (made.api.api_keys, made.api.names) == (["0123"], ["no", "1.10"])
    assert made.api.default_chat_template_kwargs == {"a": True}
    assert made.listener.allowed_origins == ("https://é.example",)
    assert made.listener.allowed_methods == ()
    rope = {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    assert made.engine == EngineOptions(
        max_model_len=4096,
        enable_prefix_caching=False,
        enforce_eager=True,
        hf_overrides={**rope, "name": "12"},
    )


def test_the_command_line_wins_over_the_file(saved):
    file = saved(CONFIG)
    made = options(f"--port 1 other {file} --api-key k --no-enforce-eager --hf-overrides.name x")
    assert (made.api.root, made.flags["port"], made.api.api_keys) == ("other", 1, ["k"])
    assert not made.engine.enforce_eager
    assert [made.engine.hf_overrides[key] for key in ("name", "rope_theta")] == ["x", 1e6]
    api = options(f"{file} --served-model-name a b").api
    assert (api.root, api.names) == ("org/m", ["a", "b"])


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n", "\ufeff"])
def test_an_empty_file_sets_nothing(content, saved):
    assert options(f"m {saved(content)}").engine == EngineOptions()


BOMB = "hf-overrides:\n  k0: &k0 [0]\n" + "".join(
    f"  k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(9)
)
BAD_FILES = {
    "lines 1 and 2 have the same key": "port: 1\nport: 2",
    "line 1 sets max-model-len too": "max-model-len: 1\nmax_model_len: 2",
    "not tabs": f"api-key:\n\t- {SECRET}",
    "is not valid YAML": f"port: 1\napi-key: '{SECRET}",
    "no-break space": "host: a\nport:\xa01\nseed: 1",
    "lines such as": f"api-key {SECRET}",
    "has a tag": f"api-key: !{SECRET}",
    "api-key is empty": f"api-key: #{SECRET}",
    "or remove the line": "api-key: null",
    "ssl-certfile is empty": "ssl-certfile:",
    "must be text": f"api-key: {{{SECRET}: 1}}",
    "line 2 of --config: 'prot' is unknown; did you mean port?": "host: a\nprot: 1",
    "true or false": "enforce-eager: maybe",
    "takes one value": "port: [1, 2]",
    "lacks sleep mode": "enable-sleep-mode: true",
    "another file": "config: other.yaml",
    "UTF-8": "host: é\n".encode("latin-1"),
    "larger than": "#" * 2**21,
    "nest": "a: " + "[" * 500_000,
    "nested more than 16": "hf-overrides: &a {a: *a}",
    "more than 10000 values": BOMB,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_the_cause(message, saved):
    assert message in error(f"m {saved(BAD_FILES[message])}")


def test_a_missing_file_is_named():
    assert "'nowhere.yaml': No such file" in error("m --config nowhere.yaml")


def test_keywords_follow_the_same_table(caplog):
    made = engine_options(
        {
            "max_model_len": "4k",
            "download_dir": Path("/models"),
            "swap_space": 4,
            "disable_log_stats": True,
            "quantization": None,
            "enable_lora": False,
            "max_num_seqs": None,
            "hf_token": SECRET,
        }
    )
    assert made == EngineOptions(max_model_len=4000, download_dir="/models", hf_token=SECRET)
    assert SECRET not in repr(made)
    assert [line.split()[0] for line in caplog.messages] == ["swap_space", "disable_log_stats"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, "^kv_cache_dtype is not supported"),
        ({"max_model_length": 4}, "did you mean max_model_len"),
        ({"colour": 4}, "'colour' is unknown$"),
        ({"port": 4}, "only for `rankwise serve`"),
        ({"hf_overrides": lambda config: config}, "must be an object"),
    ],
)
def test_a_bad_keyword_is_a_setup_error_and_a_type_error(keywords, message):
    with pytest.raises(SetupError, match=message) as caught:
        engine_options(keywords)
    assert isinstance(caught.value, TypeError)


def test_speculation_is_asked_for_in_each_of_vllms_ways(saved):
    forms = [
        """--speculative-config '{"model": "small", "num_speculative_tokens": 3}'""",
        "-sc.method draft_model -sc.model small --speculative-config.num_speculative_tokens=3",
        "--speculative-model small --num-speculative-tokens 3",
        "--spec-model small --spec-tokens 3",
        saved("speculative-config:\n  model: small\n  num_speculative_tokens: 3\n"),
    ]
    for form in forms:
        found = options(f"m {form}").engine.speculation
        assert (found.method, found.model, found.num_speculative_tokens) == (
            "draft_model",
            "small",
            3,
        )
    found = options("m --speculative-model [ngram] --ngram-prompt-lookup-max 4").engine.speculation
    assert (found.method, found.prompt_lookup_max) == ("ngram", 4)
    assert options("m --num-speculative-tokens 0").engine.speculation.method == "none"
    assert options("m").engine.speculation is None
    made = options(
        "m -sc.method ngram -sc.num_speculative_token 3 -sc.draft_tensor_parallel_size 1"
    )
    assert "did you mean num_speculative_tokens?" in made.log
    assert "'draft_tensor_parallel_size' in --speculative-config is ignored" in made.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-sc.method eagle -sc.model small", "must be ngram, draft_model or none, not 'eagle'"),
        ("-sc.method draft_model", "model in --speculative-config must be a smaller model"),
        ("-sc.num_speculative_tokens 65", "a whole number from 0 to 64, not 65"),
        ("-sc.prompt_lookup_min 5 -sc.prompt_lookup_max 4", "at least prompt_lookup_min"),
        ("-sc.adaptive 3", "must be true or false"),
        ("-sc.model one --spec-model other", "differ"),
        ("-sc ngram", "not valid JSON"),
    ],
)
def test_a_wrong_speculative_config_is_named(flags, message):
    assert message in error(f"m {flags}")
