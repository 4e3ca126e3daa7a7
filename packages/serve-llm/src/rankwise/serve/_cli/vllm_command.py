"""A command that loads a model, and so takes the flags and config files of `vllm serve`."""

from collections.abc import Sequence
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._cli.config_file import read_config_file
from rankwise.serve._cli.rewriting import CommandSignature, RewritingCommand, RewrittenLine
from rankwise.serve._cli.server_flags import log_level
from rankwise.serve._cli.syntax import dashed, read_entries, read_words, with_dotted
from rankwise.serve._log import configure_logging
from rankwise.serve._vllm_flags.outcomes import VLLM_FLAGS, sort_out
from rankwise.serve._vllm_flags.table import SHORT
from rankwise.serve._vllm_flags.values import FlagError


def rewrite(words: Sequence[str], parameters: Sequence[Any]) -> RewrittenLine:
    signature = CommandSignature(parameters)
    known = signature.flag_set({name: flag.arity for name, flag in VLLM_FLAGS.items()}, SHORT)
    line = read_words(words, known)
    path = line.flags.pop("config", None)
    saved = read_entries([] if path is None else read_config_file(path), known)
    flags, arguments, possible_key = with_dotted(with_dotted({}, saved), line), line.arguments, None
    if "model" in signature.positional:
        model = flags.pop("model", None)
        if len(arguments) >= len(signature.positional):
            if "model" in line.flags and model != arguments[0]:
                raise FlagError("the model is given twice, as an argument and by --model")
        elif model is not None:
            arguments = [str(model), *arguments]
        elif line.further_values:  # as in `--served-model-name name MODEL`
            (name, index), *others = line.further_values
            if others:
                raise FlagError(
                    f"the model can't be told from the values of --{name}; put it first, or "
                    "give --model"
                )
            arguments = [flags[name].pop(index), *arguments]
            possible_key = arguments[0] if name == "api-key" else None
    kept, warnings = sort_out(flags, signature.options, dashed)
    return RewrittenLine(signature.words(kept, arguments), warnings, possible_key)


class VllmCommand(RewritingCommand):
    def rewrite(self, words: Sequence[str]) -> RewrittenLine:
        return rewrite(words, self.params)

    def invoke(self, ctx: Any) -> Any:
        if "uvicorn_log_level" in ctx.params:  # the server's log begins with the flags' warnings
            configure_logging(log_level(ctx.params))
        try:
            return super().invoke(ctx)
        except SetupError as error:
            if (key := self.line.possible_key) and key in str(error):
                hidden = str(error).replace(key, "MODEL")
                raise SetupError(f"{hidden}. MODEL is the last word after --api-key") from None
            raise
