"""Hatch metadata hook: sets a package's version from git, and pins its siblings to that version.

The version depends on the commit alone, so a shallow clone gives the same one as a full clone.
Each package links to this file, so its sdist carries a copy.
"""

import email
import os
import subprocess
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

SERIES = "0.1"
# `git archive` fills this in, for GitHub's source downloads.
ARCHIVED = "$Format:%cs %H$"


def version_of(package: Path) -> str:
    """Such as 0.1.20261229+g31886cc: the series, the commit's day, and the commit."""
    repository = package.parent.parent if package.parent.name == "packages" else package
    if (sdist := repository / "PKG-INFO").exists():
        return email.message_from_bytes(sdist.read_bytes())["Version"]
    if not (commit := _head(repository) if ARCHIVED.startswith("$") else ARCHIVED):
        return f"{SERIES}.1+unknown"
    day, digest = commit.split()
    return f"{SERIES}.{day.replace('-', '')}+g{digest[:7]}"


def _head(repository: Path) -> str:
    # Naming the folder keeps git from looking above it, and from refusing another user's clone.
    command = ["git", "log", "-1", "--no-show-signature", "--format=%cs %H"]
    environment = os.environ | {"GIT_DIR": str(repository / ".git")}
    try:
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    except FileNotFoundError:
        return ""


class VersionHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["version"] = version = version_of(Path(self.root).resolve())
        if "dependencies" in self.config:
            listed = self.config["dependencies"]
            metadata["dependencies"] = [each.format(version=version) for each in listed]
