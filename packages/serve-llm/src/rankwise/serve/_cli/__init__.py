"""`rankwise generate` and `rankwise serve`."""

from rankwise.serve._cli.commands import generate, serve

__all__ = ["generate", "serve"]
