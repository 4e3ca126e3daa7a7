"""Reading a command line as vLLM does. Names have dashes and no leading ones.

No error quotes a word that may be a key.
"""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankwise.serve._vllm_flags.outcomes import Arity, likely_meant, unknown
from rankwise.serve._vllm_flags.values import MAX_NESTING, FlagError, json_or_text, object_of

SECRETS = ("api-key", "weights-key", "hf-token")
_BOOLEANS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}


def dashed(name: str) -> str:
    return f"--{name}"


@dataclass(frozen=True)
class FlagSet:
    arities: Mapping[str, Arity]
    shorts: Mapping[str, str]

    def find(self, written: str) -> tuple[str, bool] | None:
        """The flag's name, and whether it is negated. As in argparse, a unique start will do."""
        if not written.startswith("--"):
            return (self.shorts[written], False) if written in self.shorts else None
        forms = {f"no-{n}": (n, True) for n, arity in self.arities.items() if arity == "switch"}
        forms |= {name: (name, False) for name in self.arities}
        name = written[2:].replace("_", "-")
        longer = [form for form in forms if form.startswith(name)]
        return forms.get(longer[0] if len(longer) == 1 else name)


@dataclass
class CommandLine:
    flags: dict[str, Any] = field(default_factory=dict)
    dotted: list[tuple[str, list[str], str]] = field(default_factory=list)  # flag, keys, value
    arguments: list[str] = field(default_factory=list)
    # The flag and the index in its list, for each value that followed another with no flag between.
    further_values: list[tuple[str, int]] = field(default_factory=list)


def read_words(words: Sequence[str], known: FlagSet) -> CommandLine:
    line, rest, name = CommandLine(), deque(words), ""
    while rest:
        word = re.sub(r"^-O(?=\d)", "-O=", rest.popleft())
        if word == "--":
            line.arguments += rest
            break
        if not _is_flag(word):
            line.arguments.append(word)
            continue
        head, has_value, attached = word.partition("=")
        written, *keys = head.split(".")
        if (found := known.find(written)) is None:
            if written[:2] in known.shorts and not word[2:3].isalpha():  # as in -n2
                rest.extendleft([word[2:], word[:2]])
                continue
            raise _unknown_word(written, name, known)
        name, is_negated = found
        arity = known.arities[name]
        if keys and (arity != "one" or name in SECRETS):
            raise FlagError(f"--{name} takes no JSON object, so it has no keys")
        if arity == "switch":
            line.flags[name] = _boolean(name, attached if has_value else "true") != is_negated
            continue
        if not has_value and (not rest or known.find(re.split("[=.]", rest[0])[0])):
            if name == "hf-token":  # alone it asks for the saved token, which is the default
                continue
            raise FlagError(f"--{name} needs a value")
        value = attached if has_value else rest.popleft()
        if keys:
            line.dotted.append((name, keys, value))
        elif arity == "one":
            line.flags[name] = value
        else:
            values = line.flags.setdefault(name, [])
            values.append(value)
            while not has_value and rest and not _is_flag(rest[0]):
                line.further_values.append((name, len(values)))
                values.append(rest.popleft())
    return line


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not re.fullmatch(r"-[\d.]*", word)


def _unknown_word(written: str, previous: str, known: FlagSet) -> FlagError:
    name = written.lstrip("-").replace("_", "-")
    if previous in SECRETS and not likely_meant(name, known.arities):
        return FlagError(
            f"the flag after --{previous} is unknown; if it is a key, write --{previous}=KEY"
        )
    if len(parts := written.split()) > 1:
        return FlagError(f"{parts[0]!r:.80} and its value are one word; join them with =")
    if not written.startswith("--") and name not in known.arities:
        return FlagError(f"{written!r:.80} is unknown")
    if name.startswith("no-") and name not in known.arities:
        return FlagError(unknown(name[3:], known.arities, lambda each: f"--no-{each}"))
    if name in known.arities:
        return FlagError(f"{written} is unknown; did you mean --{name}?")
    return FlagError(unknown(name, known.arities, dashed))


def _boolean(name: str, value: object) -> bool:
    if (meant := _BOOLEANS.get(str(value).lower())) is None:
        raise FlagError(f"--{name} is a switch, so its value must be true or false")
    return meant


def read_entries(entries: Iterable[tuple[str, Any, int]], known: FlagSet) -> CommandLine:
    """What a config file's keys, values and line numbers say."""
    line, numbers = CommandLine(), dict[tuple[str, ...], int]()
    for key, value, number in entries:
        written, *keys = key.removeprefix("--").split(".")
        try:
            if (found := known.find(f"--{written}") or known.find(f"-{written}")) is None:
                # What follows a space or a sign may be a key that lost its colon.
                name = re.split(r"[^\w-]", written)[0].replace("_", "-")
                raise FlagError(unknown(name, known.arities, str))
            name, is_negated = found
            if (first := numbers.setdefault((name, *keys), number)) != number:
                raise FlagError(f"line {first} sets {name} too; keep one")
            if name == "config":
                raise FlagError("it can't name another file")
            # A template that was not filled in must not leave the server open.
            is_empty = value in ("", []) or (value is None and name == "api-key")
            if is_empty and name.startswith(("api-key", "ssl-")):
                raise FlagError(f"{name} is empty; give a value, or remove the line")
            if value == [] and name.startswith("allowed-"):  # none, where the default may be all
                value = "[]"
            if value is None or value in ("", []):
                continue
            if keys:
                line.dotted.append((name, keys, value))
            else:
                line.flags[name] = _entry_value(name, value, known.arities[name], is_negated)
        except FlagError as error:
            raise FlagError(f"in line {number} of --config: {error}") from None
    return line


def _entry_value(name: str, value: Any, arity: Arity, is_negated: bool) -> Any:
    if arity == "switch":
        return _boolean(name, value) != is_negated
    values = value if isinstance(value, list) else [value]
    if name in SECRETS and not all(isinstance(each, str) for each in values):
        raise FlagError(f"{name} must be text; put it in quotes")
    if arity == "one" and len(values) > 1:
        raise FlagError(f"{name} takes one value, not a list")
    return values if arity == "many" else values[0]


def with_dotted(flags: Mapping[str, Any], line: CommandLine) -> dict[str, Any]:
    """`flags`, overridden by the line's. `--flag.a.b 1` sets one key of that flag's object."""
    merged = {**flags, **line.flags}
    for name, keys, value in line.dotted:
        if len(keys) > MAX_NESTING:
            raise FlagError(f"--{name} is nested more than {MAX_NESTING} deep")
        inner = merged[name] = object_of(name, merged.get(name))
        *outer, last = keys
        for key in outer:
            inner[key] = inner[key] if isinstance(inner.get(key), dict) else {}
            inner = inner[key]
        if last.endswith("+"):  # adds to a list
            earlier = inner.get(last[:-1])
            added = [json_or_text(each) for each in str(value).split(",")]
            inner[last[:-1]] = (earlier if isinstance(earlier, list) else []) + added
        else:
            inner[last] = json_or_text(value) if isinstance(value, str) else value
    return merged
