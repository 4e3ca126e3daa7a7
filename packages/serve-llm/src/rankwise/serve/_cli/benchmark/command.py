"""`rankwise bench`, whose one subcommand is `serve`."""

import inspect
from collections.abc import Sequence
from typing import Any

from typer import Exit, Typer
from typer.core import TyperGroup

from rankwise.comm import SetupError
from rankwise.serve._cli.benchmark.arguments import rewrite
from rankwise.serve._cli.benchmark.options import BenchOptions
from rankwise.serve._cli.rewriting import RewritingCommand, RewrittenLine

_VLLMS_OTHERS = ("latency", "throughput", "startup", "sweep", "mm-processor")


class _Benchmarks(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _VLLMS_OTHERS:
            raise SetupError(f"Rankwise has no `bench {args[0]}`; it has only `bench serve`")
        return super().resolve_command(ctx, args)


class _ServeCommand(RewritingCommand):
    def rewrite(self, words: Sequence[str]) -> RewrittenLine:
        return rewrite(words, self.params)


def _serve(**flags: Any) -> None:
    """Measure the throughput and latency of any OpenAI-compatible server."""
    options = BenchOptions(**flags)
    from rankwise.serve._cli.benchmark.run import run_benchmark

    raise Exit(run_benchmark(options))


_serve.__signature__ = inspect.signature(BenchOptions)  # type: ignore[attr-defined]
_serve.__annotations__ = BenchOptions.__annotations__

bench = Typer(cls=_Benchmarks, help="Measure a running server.", no_args_is_help=True)
bench.command("serve", cls=_ServeCommand)(_serve)
