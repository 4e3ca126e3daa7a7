"""Applying the table to the flags that a user gave. Names have dashes and no leading ones."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rankwise.serve._step import BLOCK_TOKENS
from rankwise.serve._vllm_flags import table
from rankwise.serve._vllm_flags.values import FlagError, json_or_text, object_of

Arity = Literal["switch", "one", "many"]

_RENAMED = {
    "device-memory-utilization": "gpu-memory-utilization",
    "disable-log-requests": "disable-uvicorn-access-log",
    "max-num-queued-reqs": "max-queued-seqs",
    "override-pooler-config": "pooler-config",
}
# The keys of --structured-outputs-config, each of which is also a flag.
_STRUCTURED_OUTPUT_FLAGS = {
    "backend": "guided-decoding-backend",
    "disable_fallback": "guided-decoding-disable-fallback",
    "disable_any_whitespace": "guided-decoding-disable-any-whitespace",
    "disable_additional_properties": "guided-decoding-disable-additional-properties",
    "reasoning_parser": "reasoning-parser",
    "reasoning_parser_plugin": "reasoning-parser-plugin",
}
# Flags that each stand for a key of --speculative-config.
_SPECULATIVE_KEYS = {
    "spec-method": "method",
    **dict.fromkeys(["spec-model", "speculative-model"], "model"),
    **dict.fromkeys(["spec-tokens", "num-speculative-tokens"], "num_speculative_tokens"),
    "ngram-prompt-lookup-min": "prompt_lookup_min",
    "ngram-prompt-lookup-max": "prompt_lookup_max",
}
_SAFETENSORS_LOADERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer")
# The runner that each value of a flag asks for.
_RUNNERS = {
    "runner": {"generate": "generate", "pooling": "pooling"},
    "task": {"generate": "generate", "embed": "pooling", "embedding": "pooling"},
    "convert": {"embed": "pooling"},
}
_LEFT_OUT = ("", "none", "null", "{}", "[]", "['']")


@dataclass(frozen=True)
class VllmFlag:
    outcome: Literal["done", "always on", "meaningless", "lacking"]
    reason: str
    arity: Arity
    neutral: tuple[str, ...]  # the values that ask for nothing


def _row(outcome: Any, reason: str, entries: str) -> Iterable[tuple[str, VllmFlag]]:
    for entry in entries.split():
        name, takes_value, values = entry.partition("=")
        arity: Arity = "many" if values == "..." else "one" if takes_value else "switch"
        yield name, VllmFlag(outcome, reason, arity, (*_LEFT_OUT, *values.split("|")))


_ROWS = [
    ("done", "", table.DONE),
    ("done", "only `rankwise serve` uses it", table.DONE_IN_SERVER),
    ("always on", "", table.ALWAYS_ON),
    *(("meaningless", *row) for row in table.MEANINGLESS.items()),
    *(("lacking", *row) for row in table.LACKING.items()),
]
VLLM_FLAGS = dict(flag for row in _ROWS for flag in _row(*row))


def sort_out(
    given: Mapping[str, Any], own: Collection[str], spell: Callable[[str], str]
) -> tuple[dict[str, Any], list[str]]:
    """The values of the flags in `own`, and a warning for each flag that has no meaning.

    Refuses all the others at once. `spell` writes a name as the user does.
    """
    kept, warnings, refusals = {}, [], []
    for name, value in _unfolded(given).items():
        flag = VLLM_FLAGS.get(name)
        if reason := _why_meaningless(name, value, own):
            warnings.append(f"{spell(name)} is ignored: {reason}")
        elif name in own or _RENAMED.get(name) in own:
            kept[_RENAMED.get(name, name)] = value
        elif flag is None:
            refusals.append(unknown(name, own, spell))
        elif flag.outcome == "done":
            refusals.append(f"{spell(name)} is only for `rankwise serve`; leave it out")
        elif flag.outcome == "lacking" and not _is_neutral(flag, value):
            remedy = "leave it out"
            if allowed := [each for each in flag.neutral if each not in (*_LEFT_OUT, "...")]:
                remedy += f", or give {allowed[0]}"
            refusals.append(
                f"{spell(name)} is not supported: Rankwise lacks {flag.reason}; {remedy}"
            )
    if refusals:
        raise FlagError("\n".join(refusals))
    return kept, warnings


def unknown(name: str, own: Iterable[str], spell: Callable[[str], str]) -> str:
    meant = likely_meant(name, own)
    return f"{spell(name)!r:.80} is unknown" + (f"; did you mean {spell(meant)}?" if meant else "")


def likely_meant(name: str, own: Iterable[str]) -> str | None:
    """Only for a slip of a few letters: a flag that merely looks alike does something else."""
    for match in difflib.get_close_matches(name[:80], {*own, *VLLM_FLAGS}, cutoff=0.7):
        if sum(step[0] != " " for step in difflib.ndiff(name[:80], match)) <= 3:
            return match
    return None


def _why_meaningless(name: str, value: Any, own: Collection[str]) -> str | None:
    if name == "block-size" and str(value).isdecimal() and int(value) not in (0, BLOCK_TOKENS):
        return f"a block has {BLOCK_TOKENS} tokens, and its size changes no answer"
    if name == "load-format" and value in _SAFETENSORS_LOADERS:
        return "Rankwise's own loader reads the same safetensors"
    if name in own or _RENAMED.get(name) in own or name not in VLLM_FLAGS or value is None:
        return None
    return None if VLLM_FLAGS[name].outcome == "lacking" else VLLM_FLAGS[name].reason


def _is_neutral(flag: VllmFlag, value: Any) -> bool:
    if flag.arity == "switch":
        return not value
    number = json_or_text(value) if isinstance(value, str) else value
    return (f"{number:g}" if isinstance(number, float) else str(value).lower()) in flag.neutral


def _unfolded(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the flags that stand for others into those."""
    flags = dict(given)
    for name in ("pooler-config", "override-pooler-config", "lora-modules", "speculative-config"):
        if str(flags.get(name)).lower() in _LEFT_OUT:
            flags.pop(name, None)
    name = "structured-outputs-config"
    for key, value in object_of(name, flags.pop(name, None)).items():
        if key in _STRUCTURED_OUTPUT_FLAGS:
            flags.setdefault(_STRUCTURED_OUTPUT_FLAGS[key], value)
        elif value:
            raise FlagError(f"{key!r:.80} in --{name} is not supported; leave it out")
    for name in ("rope-scaling", "rope-theta"):
        if (value := flags.pop(name, None)) is not None:
            value = object_of(name, value) if name == "rope-scaling" else json_or_text(str(value))
            _move_into(flags, "hf-overrides", name.replace("-", "_"), value, name)
    for name, key in _SPECULATIVE_KEYS.items():
        if str(value := flags.pop(name, None)).lower() not in _LEFT_OUT:
            value = value if key in ("method", "model") else json_or_text(str(value))
            _move_into(flags, "speculative-config", key, value, name)
    if "kv-cache-dtype" in flags and flags["kv-cache-dtype"] == flags.get("dtype"):
        del flags["kv-cache-dtype"]
    if flags.get("distributed-executor-backend") == "uni":  # one worker, on this machine
        flags["distributed-executor-backend"] = "mp"
    has_replicas = str(flags.get("data-parallel-size") or 1) != "1"
    if flags.pop("data-parallel-backend", None) == "ray" and has_replicas:
        flags["distributed-executor-backend"] = "ray"
    if flags.get("lora-target-modules") and (flags.get("enable-lora") or "lora-modules" in flags):
        raise FlagError(
            "--lora-target-modules is not supported: Rankwise applies all of an adapter; leave it "
            "out"
        )
    if runner := _runner({name: flags.pop(name, None) for name in _RUNNERS}):
        flags["runner"] = runner
    return flags


def _move_into(flags: dict[str, Any], owner: str, key: str, value: Any, name: str) -> None:
    """Sets a key of the flag `owner` to the value that the flag `name` had."""
    flags[owner] = object_of(owner, flags.get(owner))
    if flags[owner].setdefault(key, value) != value:
        raise FlagError(f"--{name} and --{owner} differ about it; keep one")


def _runner(given: Mapping[str, Any]) -> str | None:
    asked = {}
    for name, value in given.items():
        if (word := str(value).lower()) in _RUNNERS[name]:
            asked[_RUNNERS[name][word]] = name
        elif word not in ("auto", *_LEFT_OUT):
            raise FlagError(
                f"--{name} {value!r:.80} is not supported: Rankwise only generates and embeds; "
                f"give auto or {' or '.join(_RUNNERS[name])}"
            )
    if len(asked) > 1:
        raise FlagError(f"--{' and --'.join(asked.values())} contradict each other; keep one")
    return next(iter(asked), None)
