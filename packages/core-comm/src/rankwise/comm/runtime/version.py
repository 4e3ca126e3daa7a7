"""Refusing mixed versions. Messages between processes are positional, so they would be misread.

Each package's version is set from git when it is built. One that was built without git, or is on
`sys.path` without being installed, has no version, and isn't checked.
"""

import importlib.metadata
import socket
import sys
from collections.abc import Callable

from rankwise.comm._errors import SetupError

FIRST_RELEASE = "0.1.0"  # the version of a peer that doesn't say which it has


def version_probe() -> Callable[..., tuple[str, str | None]]:
    """A function that gives its process's host name and version.

    It is nested, and so pickled by value: a process can run it whatever modules it has.
    """

    def probe(*_: object, package: str = "rankwise-comm") -> tuple[str, str | None]:
        found = importlib.metadata.distributions(name=package)
        version = next((each.version for each in found), "+unknown")
        return socket.gethostname(), None if version.endswith("+unknown") else version

    return probe


HOSTNAME, VERSION = version_probe()()


def describe_mismatch(who: str, hostname: str, version: str | None) -> str | None:
    if None in (version, VERSION) or version == VERSION:
        return None
    return (
        f"{who} on {hostname} has Rankwise {version}, but rankwise-comm on {HOSTNAME} is "
        f"{VERSION}; install every Rankwise package, on every machine, from the same commit"
    )


def check_version(who: str, hostname: str, version: str | None) -> None:
    if mismatch := describe_mismatch(who, hostname, version):
        raise SetupError(mismatch)


class FirstReleaseGuard:
    """The first release's packages don't check comm's version, and import modules that are gone.

    As the last entry of `sys.meta_path`, this sees only imports that are about to fail.
    """

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        for sibling in ("dag", "train", "serve") if name.startswith("rankwise.comm._") else ():
            if f"rankwise.{sibling}" in sys.modules:
                package = f"rankwise-{sibling}"
                if mismatch := describe_mismatch(package, *version_probe()(package=package)):
                    raise ImportError(mismatch)
