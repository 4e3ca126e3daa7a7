"""The subcommands of `rankwise`. Every one of them imports this, so keep the imports light."""

from rankwise.serve._cli.batch.command import run_batch
from rankwise.serve._cli.benchmark.command import bench
from rankwise.serve._cli.client.commands import chat, complete
from rankwise.serve._cli.commands import generate, serve

__all__ = ["bench", "chat", "complete", "generate", "run_batch", "serve"]
