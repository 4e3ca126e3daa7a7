"""The records of a TensorBoard event file.

tensorboardX only encodes them. Its writer needs room in /dev/shm, and hangs once a write fails.
"""

import math
import socket
import struct
import sys
import time
from collections.abc import Iterable
from typing import Any

FOLDER = "tensorboard"


def new_file_name() -> str:
    """TensorBoard reads files in the order of their names."""
    now = time.time_ns()
    return f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.{now}"


def header() -> bytes:
    return _record(file_version="brain.Event:2")


def restart(step: int) -> bytes:
    """Makes TensorBoard drop what it has from this step on."""
    return _record(step=step, session_log={"status": "START"})


def scalars(step: int, values: Iterable[tuple[str, float]]) -> bytes:
    from tensorboardX.summary import scalar

    encoded = [scalar(name, _as_float(value)).value[0] for name, value in values]
    return _record(step=step, summary={"value": encoded}) if encoded else b""


def _as_float(value: float) -> float:
    if abs(value) > sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    return float(value)


def _record(**fields: Any) -> bytes:
    # Slow to import, and workers never need it.
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    pieces = (struct.pack("<Q", len(event)), event)
    return b"".join(piece + struct.pack("<I", masked_crc32c(piece)) for piece in pieces)
