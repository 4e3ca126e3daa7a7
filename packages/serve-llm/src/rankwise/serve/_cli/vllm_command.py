"""A command that takes vLLM's flags and syntax, by rewriting its line into plain typer's."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from typer.core import TyperCommand

from rankwise.comm import SetupError
from rankwise.serve._cli.config_file import read_config_file
from rankwise.serve._cli.server_flags import log_level
from rankwise.serve._cli.syntax import FlagSet, dashed, read_entries, read_words, with_dotted
from rankwise.serve._log import configure_logging, logger
from rankwise.serve._vllm_flags.outcomes import VLLM_FLAGS, Arity, sort_out
from rankwise.serve._vllm_flags.table import SHORT
from rankwise.serve._vllm_flags.values import FlagError


@dataclass(frozen=True)
class RewrittenLine:
    words: list[str]
    warnings: Sequence[str] = ()
    possible_key: str | None = None  # the model, if it was the last word after --api-key


def rewrite(words: Sequence[str], parameters: Sequence[Any]) -> RewrittenLine:
    """`parameters` are the command's, as typer made them."""
    positional = [each.name for each in parameters if each.param_type_name == "argument"]
    options = {
        max(each.opts, key=len).lstrip("-"): each
        for each in parameters
        if each.param_type_name == "option"
    }
    flag_words = words[: words.index("--")] if "--" in words else words
    if any(word == "-h" or word.partition("=")[0] == "--help" for word in flag_words):
        return RewrittenLine(["--help"])
    known = _flag_set(options)
    line = read_words(words, known)
    path = line.flags.pop("config", None)
    saved = read_entries([] if path is None else read_config_file(path), known)
    flags, arguments, possible_key = with_dotted(with_dotted({}, saved), line), line.arguments, None
    if "model" in positional and "model" not in options:
        model = flags.pop("model", None)
        if len(arguments) >= len(positional):
            if "model" in line.flags and model != arguments[0]:
                raise FlagError("the model is given twice, as an argument and by --model")
        elif model is not None:
            arguments = [str(model), *arguments]
        elif line.last_run is not None:  # as in `--served-model-name name MODEL`
            name, index = line.last_run
            arguments = [flags[name].pop(index), *arguments]
            possible_key = arguments[0] if name == "api-key" else None
    if len(arguments) > len(positional):
        takes = " and ".join(name.upper() for name in positional) or "none"
        raise FlagError(
            f"{len(arguments)} words belong to no flag, and the command takes {takes}; a switch "
            "takes no value, and a value with spaces needs quotes"
        )
    kept, warnings = sort_out(flags, options, dashed)
    plain = [word for name, value in kept.items() for word in _words(options[name], name, value)]
    return RewrittenLine([*plain, "--", *arguments], warnings, possible_key)


def _flag_set(options: dict[str, Any]) -> FlagSet:
    arities: dict[str, Arity] = {name: flag.arity for name, flag in VLLM_FLAGS.items()}
    shorts = dict(SHORT)
    for name, option in options.items():
        arities[name] = "switch" if option.is_flag else "many" if option.multiple else "one"
        shorts |= {short: name for short in option.opts if not short.startswith("--")}
    return FlagSet(arities, shorts)


def _words(option: Any, name: str, value: Any) -> list[str]:
    if option.is_flag:
        return [dashed(name)] if value else option.secondary_opts[:1]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}={each if isinstance(each, str) else json.dumps(each)}" for each in values]


class VllmCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            self._line = rewrite(args, self.params)
        except FlagError as error:
            ctx.fail(str(error))
        return super().parse_args(ctx, list(self._line.words))

    def invoke(self, ctx: Any) -> Any:
        if "uvicorn_log_level" in ctx.params:  # the server's log begins with these warnings
            configure_logging(log_level(ctx.params))
        for warning in self._line.warnings:
            logger.warning("%s", warning)
        try:
            return super().invoke(ctx)
        except SetupError as error:
            if (key := self._line.possible_key) and key in str(error):
                hidden = str(error).replace(key, "MODEL")
                raise SetupError(f"{hidden}. MODEL is the last word after --api-key") from None
            raise
