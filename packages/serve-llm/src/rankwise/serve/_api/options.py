"""The server's options. Importing them doesn't import the web framework."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._api.tool_parsers import PARSERS


@dataclass(frozen=True, kw_only=True)
class ListenerOptions:
    """How clients reach the routes."""

    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    root_path: str | None = None


@dataclass(frozen=True, kw_only=True)
class ApiOptions:
    """What the routes do."""

    root: str  # the model's folder or hub name
    names: list[str]  # what clients call the model
    lora_modules: Mapping[str, str] = field(default_factory=dict)  # each adapter's path, by name
    updates_adapters: bool = False  # whether clients may load and unload them
    api_keys: Sequence[str] = ()
    weights_key: str | None = None
    tool_call_parser: str | None = None
    max_queued_seqs: int = 4096
    strict_requests: bool = False
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    exclude_tools_when_tool_choice_none: bool = False
    return_tokens_as_token_ids: bool = False
    enable_force_include_usage: bool = False
    logs_requests: bool = True
    unlogged_paths: Sequence[str] = ()
    logs_stats: bool = True

    def __post_init__(self) -> None:
        keys = [*(("--api-key", key) for key in self.api_keys), ("--weights-key", self.weights_key)]
        for flag, key in keys:
            if key is not None and not (key and key.isprintable() and key == key.strip()):
                raise SetupError(
                    f"{flag} is empty, or has a control character or a space at one end; give "
                    "another key, or leave the flag out"
                )
        if taken := sorted(self.lora_modules.keys() & self.names):
            raise SetupError(f"{taken[0]!r} in --lora-modules is the model's name; give another")
        if self.tool_call_parser not in (None, *PARSERS):
            raise SetupError(
                f"--tool-call-parser must be {' or '.join(PARSERS)}, not {self.tool_call_parser}"
            )
