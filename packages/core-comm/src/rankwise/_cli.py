"""The `rankwise` command. Packages add subcommands under the `rankwise.commands` entry point.

Each is a `typer.Typer` or a function, whose `command_class`, if it has one, parses its flags.
"""

import signal
import sys
from importlib.metadata import entry_points, version
from typing import Annotated


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run() -> None:
    # Imported here, so that Ctrl-C during torch's slow import is handled too.
    import typer

    from rankwise.comm import RankwiseError

    def show_version(is_asked: bool) -> None:
        if is_asked:
            print(version("rankwise-comm"))
            raise typer.Exit

    def root(
        _: Annotated[
            bool,
            typer.Option(
                "--version", "-v", callback=show_version, is_eager=True, help="Show the version."
            ),
        ] = False,
    ) -> None:
        """Run a PyTorch model across many processes and machines."""

    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # rich's tables cut long flags short
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(root)
    for command in sorted(entry_points(group="rankwise.commands"), key=lambda point: point.name):
        if isinstance(loaded := command.load(), typer.Typer):
            app.add_typer(loaded, name=command.name)
        else:
            app.command(command.name, cls=getattr(loaded, "command_class", None))(loaded)
    try:
        app()
    except RankwiseError as error:
        sys.exit(f"error: {error}")
