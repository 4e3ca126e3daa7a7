"""The `rankwise` command. Packages add subcommands under the `rankwise.commands` entry point."""

import signal
import sys
from importlib.metadata import entry_points


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run() -> None:
    # Imported here, so that Ctrl-C during torch's slow import is handled too.
    import typer

    from rankwise.comm import RankwiseError

    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Run a PyTorch model across many processes and machines.")(lambda: None)
    for command in sorted(entry_points(group="rankwise.commands"), key=lambda point: point.name):
        if isinstance(loaded := command.load(), typer.Typer):
            app.add_typer(loaded, name=command.name)
        else:
            app.command(command.name)(loaded)
    try:
        app()
    except RankwiseError as error:
        sys.exit(f"error: {error}")
