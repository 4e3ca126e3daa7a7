"""The flags that only `serve` has, and the options that they make."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import Option

from rankwise.comm import SetupError
from rankwise.serve._api.options import ApiOptions, ListenerOptions
from rankwise.serve._api.tool_parsers import PARSERS
from rankwise.serve._log import logger
from rankwise.serve._vllm_flags.values import FlagError, json_of, object_of

_KEY_VARIABLES = ("RANKWISE_API_KEY", "VLLM_API_KEY")
_UPDATING_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_LORA_KEYS = {"name", "path", "base_model_name", "is_3d_lora_weight"}
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_LEVEL_ALIASES = {"TRACE": "DEBUG", "WARN": "WARNING", "FATAL": "CRITICAL"}


def _flag(kind: Any, default: Any, text: str, *names: str, **settings: Any) -> tuple[Any, Any]:
    return Annotated[kind, Option(*names, help=text, **settings)], default


def _text(metavar: str, text: str, **settings: Any) -> tuple[Any, Any]:
    return _flag(str | None, None, text, metavar=metavar, **settings)


def _texts(metavar: str, text: str) -> tuple[Any, Any]:
    return _flag(list[str] | None, None, text, metavar=f"{metavar}...")


_SWITCHES = {
    "allow_credentials": "Let pages on those origins send cookies.",
    "enable_auto_tool_choice": "Let the model decide to call tools.",
    "exclude_tools_when_tool_choice_none": "With tool_choice none, keep tools out of the prompt.",
    "strict_requests": "Answer 400 to a request with an unknown field.",
    "return_tokens_as_token_ids": "In logprobs, write each token as token_id:N.",
    "enable_force_include_usage": "Send usage in every stream.",
    "disable_uvicorn_access_log": "Log no line for each request.",
    "disable_log_stats": "Log no throughput line.",
    "disable_frontend_multiprocessing": "Run the engine in the HTTP process.",
}
# Each has its annotation for typer, and its default.
SERVER_FLAGS = {
    "host": _flag(str, "127.0.0.1", "The address to listen on."),
    "port": _flag(int, 8000, "0 picks a free one.", min=0, max=65535),
    "served_model_name": _texts("NAME", "What clients call the model."),
    "lora_modules": _texts("NAME=PATH", "LoRA adapters, which a request chooses by its model."),
    "api_key": _texts(
        "KEY", f"Needed for every route but /health. The default is {' or '.join(_KEY_VARIABLES)}."
    ),
    "weights_key": _text(
        "KEY", "Turns on comm.push_weights, with this key.", envvar="RANKWISE_WEIGHTS_KEY"
    ),
    "ssl_certfile": _text("FILE", "Serve HTTPS, with this certificate chain."),
    "ssl_keyfile": _text("FILE", "The certificate's private key."),
    "ssl_ca_certs": _text("FILE", "The authorities that sign clients' certificates."),
    "ssl_cert_reqs": _flag(int, 0, "Clients' certificates: 1 optional, 2 required.", min=0, max=2),
    "ssl_ciphers": _text("LIST", "The ciphers for TLS 1.2, in OpenSSL's form."),
    "root_path": _text("PATH", "The prefix under which a proxy offers the routes."),
    "allowed_origins": _texts("ORIGIN", "Web pages that may call the API. The default is none."),
    "allowed_methods": _texts("METHOD", "The methods that they may use. The default is all."),
    "allowed_headers": _texts("HEADER", "The headers that they may send. The default is all."),
    "tool_call_parser": _text("NAME", f"How the model writes calls: {', '.join(PARSERS)}."),
    "default_chat_template_kwargs": _text("JSON", "For the chat template. A request's own win."),
    "max_queued_seqs": _flag(
        int, 4096, "Sequences, running or waiting, past which requests get 429.", min=1
    ),
    "shutdown_timeout": _flag(
        int, 7, "Seconds that open requests get after SIGTERM or Ctrl-C.", min=0
    ),
    "log_level": _text("LEVEL", "debug, info, warning, error or critical. The default is info."),
    "uvicorn_log_level": _text("LEVEL", "The same, if no log level is given."),
    "disable_access_log_for_endpoints": _texts("PATH", "Log no line for requests to these."),
    **{
        name: _flag(bool, False, text, "--" + name.replace("_", "-"))
        for name, text in _SWITCHES.items()
    },
}


def log_level(flags: Mapping[str, Any]) -> str:
    sources = {
        "--log-level": flags["log_level"],
        "--uvicorn-log-level": flags["uvicorn_log_level"],
        "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL"),
    }
    for source, written in sources.items():
        if written:
            level: str = _LEVEL_ALIASES.get(written.upper(), written.upper())
            if level not in _LEVELS:
                raise SetupError(f"{source} must be {' or '.join(_LEVELS)}, not {written!r:.80}")
            return level
    return "INFO"


def api_options(model: str, flags: Mapping[str, Any]) -> ApiOptions:
    parser = flags["tool_call_parser"]
    if flags["enable_auto_tool_choice"] and parser is None:
        raise SetupError("--enable-auto-tool-choice and --tool-call-parser go together; give both")
    if parser is not None and not flags["enable_auto_tool_choice"]:
        logger.warning("--tool-call-parser is ignored: it needs --enable-auto-tool-choice")
        parser = None
    # Not typer's `envvar`, which would split a key at its spaces.
    from_environment = [key for name in _KEY_VARIABLES if (key := os.environ.get(name))]
    return ApiOptions(
        root=model,
        names=list(flags["served_model_name"] or [model]),
        lora_modules=_lora_modules(flags["lora_modules"] or ()),
        updates_adapters=os.environ.get(_UPDATING_VARIABLE, "").strip().lower() in ("1", "true"),
        api_keys=list(flags["api_key"] or from_environment[:1]),
        weights_key=flags["weights_key"],
        tool_call_parser=parser,
        max_queued_seqs=flags["max_queued_seqs"],
        strict_requests=flags["strict_requests"],
        default_chat_template_kwargs=object_of(
            "default-chat-template-kwargs", flags["default_chat_template_kwargs"]
        ),
        exclude_tools_when_tool_choice_none=flags["exclude_tools_when_tool_choice_none"],
        return_tokens_as_token_ids=flags["return_tokens_as_token_ids"],
        enable_force_include_usage=flags["enable_force_include_usage"],
        logs_requests=not flags["disable_uvicorn_access_log"],
        unlogged_paths=_items("disable_access_log_for_endpoints", flags),
        logs_stats=not flags["disable_log_stats"],
    )


def _lora_modules(words: Sequence[str]) -> dict[str, str]:
    """Each word is NAME=PATH, a JSON object with a name and a path, or a JSON list of those."""
    entries: list[Any] = []
    for word in filter(None, words):
        given = json_of("lora-modules", word) if word.lstrip()[:1] in ("{", "[") else word
        entries += given if isinstance(given, list) else [given]
    paths: dict[str, str] = {}
    for entry in entries:
        name = path = None
        if isinstance(entry, str):
            name, _, path = entry.partition("=")
        elif isinstance(entry, dict) and entry.keys() <= _LORA_KEYS:
            name, path = entry.get("name"), entry.get("path")
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise FlagError(
                f'--lora-modules takes NAME=PATH or {{"name": "NAME", "path": "PATH"}}, not '
                f"{entry!r:.200}"
            )
        if paths.setdefault(name, path) != path:
            raise FlagError(f"--lora-modules has two adapters named {name!r:.80}; rename one")
    return paths


def listener_options(flags: Mapping[str, Any]) -> ListenerOptions:
    names = [field.name for field in dataclasses.fields(ListenerOptions)]
    given: dict[str, Any] = {
        name: _items(name, flags) if name.startswith("allowed_") else flags[name]
        for name in names
        if flags[name] not in (None, [], ())
    }
    return ListenerOptions(**given)


def _items(name: str, flags: Mapping[str, Any]) -> Sequence[str]:
    """Each of the flag's words is a JSON list, or values between commas."""
    flag, items = name.replace("_", "-"), []
    for word in flags[name] or ():
        if word.lstrip().startswith("["):
            items += json_of(flag, word)
        else:
            items += [part.strip() for part in word.split(",") if part.strip()]
    if not all(isinstance(item, str) for item in items):
        raise FlagError(f"--{flag} must be a list of strings")
    return tuple(items)
