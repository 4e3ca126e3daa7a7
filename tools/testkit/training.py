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


def steps(result):
    return [metrics["step"] for metrics in result.metrics_history]


def first_time(path):
    """True for exactly one caller, across processes and restarts."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


# A folder with all that tends to get lost: by path, the mode and the content, or None for a folder.
AWKWARD_TREE = {
    "empty": (0o750, None),
    "read-only": (0o555, None),
    "read-only/inner": (0o700, None),
    "read-only/w[0].bin": (0o444, b"zero"),
    "run.sh": (0o755, b"#!/bin/sh"),
    "secret": (0o600, b""),
    "w*": (0o644, b"star"),
    "w? #1 é.gz": (0o644, b"not zipped"),
}


def make_tree(folder, tree):
    for name, (_, content) in tree.items():
        Path(folder, name).mkdir() if content is None else Path(folder, name).write_bytes(content)
    for name, (mode, _) in tree.items():
        Path(folder, name).chmod(mode)


def tree_of(folder):
    """In `make_tree`'s form, less the manifest."""
    return {
        str(path.relative_to(folder)): (
            path.stat().st_mode & 0o777,
            None if path.is_dir() else path.read_bytes(),
        )
        for path in Path(folder).rglob("*")
        if path.name != "rankwise-manifest.json"
    }


def save_tree(metrics, tree, **options):
    with tempfile.TemporaryDirectory() as folder:
        make_tree(folder, tree)
        train.report(metrics, train.Checkpoint.from_directory(folder), **options)
