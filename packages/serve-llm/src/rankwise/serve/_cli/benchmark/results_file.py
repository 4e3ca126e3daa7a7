"""Saving a benchmark's result as JSON."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._cli.benchmark.options import BenchOptions
from rankwise.serve._cli.terminal import tell


def result_path(options: BenchOptions, model: str, date: str) -> Path | None:
    """Makes the folder and checks the path, so that a long run is not lost to a typing mistake."""
    if not (options.save_result or options.append_result):
        if options.result_filename or options.save_detailed or options.result_dir != ".":
            tell("warning: nothing is saved without --save-result")
        return None
    limit = f"-concurrency{options.max_concurrency}" if options.max_concurrency else ""
    load = f"{options.request_rate}qps{limit}"
    name = f"{options.label or options.backend}-{load}-{Path(model).name}-{date}.json"
    path = Path(options.result_dir).expanduser() / os.path.expanduser(
        options.result_filename or name
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = os.path.lexists(path)
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise _unwritable(path, error) from None
    return path


def save(path: Path, result: Mapping[str, Any], appends: bool) -> None:
    # JSON has no infinity.
    plain = {key: "inf" if value == math.inf else value for key, value in result.items()}
    try:
        with path.open("a" if appends else "w") as file:
            file.write(("\n" if appends and path.stat().st_size else "") + json.dumps(plain))
    except OSError as error:
        raise _unwritable(path, error) from None
    tell(f"Saved {path}")


def _unwritable(path: Path, error: OSError) -> SetupError:
    return SetupError(
        f"cannot write {path} ({error.strerror}); check --result-dir and --result-filename"
    )
