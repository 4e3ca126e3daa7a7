"""Commands that take vLLM's syntax, by rewriting their line into plain typer's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from typer.core import TyperCommand

from rankwise.serve._cli.syntax import FlagSet, dashed, read_words, with_dotted
from rankwise.serve._log import logger
from rankwise.serve._vllm_flags.outcomes import Arity
from rankwise.serve._vllm_flags.values import FlagError


@dataclass(frozen=True)
class RewrittenLine:
    words: list[str]
    warnings: Sequence[str] = ()
    possible_key: str | None = None  # the model, if it was the last word after --api-key


class CommandSignature:
    """What a command takes, from the parameters that typer made for it."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self.positional = [each.name for each in parameters if each.param_type_name == "argument"]
        self.options = {
            max(each.opts, key=len).lstrip("-"): each
            for each in parameters
            if each.param_type_name == "option"
        }

    def flag_set(
        self, other_flags: Mapping[str, Arity], other_shorts: Mapping[str, str]
    ) -> FlagSet:
        arities, shorts = dict(other_flags), dict(other_shorts)
        for name, option in self.options.items():
            arities[name] = "switch" if option.is_flag else "many" if option.multiple else "one"
            shorts |= {short: name for short in option.opts if not short.startswith("--")}
        return FlagSet(arities, shorts)

    def words(self, flags: Mapping[str, Any], arguments: Sequence[str]) -> list[str]:
        if len(arguments) > len(self.positional):
            takes = " and ".join(name.upper() for name in self.positional) or "none"
            raise FlagError(
                f"{len(arguments)} words belong to no flag, and the command takes {takes}; a "
                "switch takes no value, and a value with spaces needs quotes"
            )
        plain = [word for name, value in flags.items() for word in self._words(name, value)]
        return [*plain, "--", *arguments]

    def _words(self, name: str, value: Any) -> list[str]:
        if self.options[name].is_flag:
            return [dashed(name)] if value else self.options[name].secondary_opts[:1]
        values = value if isinstance(value, list) else [value]
        return [f"--{name}={x if isinstance(x, str) else json.dumps(x)}" for x in values]


class RewritingCommand(TyperCommand):
    def rewrite(self, words: Sequence[str]) -> RewrittenLine:
        signature = CommandSignature(self.params)
        line = read_words(words, signature.flag_set({}, {}))
        return RewrittenLine(signature.words(with_dotted({}, line), line.arguments))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flag_words = args[: args.index("--")] if "--" in args else args
        wants_help = any(word == "-h" or word.partition("=")[0] == "--help" for word in flag_words)
        try:
            self.line = RewrittenLine(["--help"]) if wants_help else self.rewrite(args)
        except FlagError as error:
            ctx.fail(str(error))
        return super().parse_args(ctx, list(self.line.words))

    def invoke(self, ctx: Any) -> Any:
        for warning in self.line.warnings:
            logger.warning("%s", warning)
        return super().invoke(ctx)
