"""Refuses a rankwise-comm of another version. Train and serve link to this file.

It is imported first, and uses nothing of comm, whose modules differ between versions.
"""

import contextlib
import socket
from importlib.metadata import PackageNotFoundError, version

_PACKAGE = str(__package__).replace(".", "-")

with contextlib.suppress(PackageNotFoundError):  # on `sys.path`, but not installed
    if (_own := version(_PACKAGE)) != (_comm := version("rankwise-comm")):
        raise ImportError(
            f"{socket.gethostname()} has {_PACKAGE} {_own} but rankwise-comm {_comm}; "
            "install every Rankwise package from the same commit"
        )
