"""Small pieces of training functions."""

import json
import tempfile
from pathlib import Path

from rankwise import train


def rank():
    return train.get_context().get_world_rank()


def save(metrics, files, **options):
    """Reports a checkpoint that holds these JSON files, or none if there are no files."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(json.dumps(content))
        train.report(metrics, train.Checkpoint.from_directory(folder) if files else None, **options)


def load(checkpoint, name, default=None):
    if checkpoint is None:
        return default
    with checkpoint.as_directory() as folder:
        return json.loads(Path(folder, name).read_text())


def first_time(path):
    """True for exactly one caller, across processes and restarts."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
