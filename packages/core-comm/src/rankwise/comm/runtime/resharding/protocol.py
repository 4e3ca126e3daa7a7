"""What a training rank and a server say over HTTP: one request, answered in lines of JSON.

The server answers with `Routes` and then `Done`, or at any point with `Failure`. A rank that hangs
up cancels the push. Neither side unpickles anything, here or on the channels.

A trainer and a server are upgraded separately, so the JSON of a whole model's push never changes.
Other kinds of push add a field, which a server that doesn't know it refuses. Each side gives its
version in a header, which older ones ignore.
"""

import functools
import logging
from typing import Annotated, Any, Literal
from urllib.parse import quote

import msgspec

from rankwise.comm.runtime.channels import Address
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.resharding.boxes import Box, TransferChunk
from rankwise.comm.runtime.version import FIRST_RELEASE, VERSION, describe_mismatch

PATH = "/push_weights"
VERSION_HEADER = "Rankwise-Version"
HEADERS = {VERSION_HEADER: VERSION or "unknown"}
MAX_RANKS = 4096
MAX_SECONDS = 3600.0
MAX_ADAPTER_NAME = 1024


class ShardMetadata(msgspec.Struct, frozen=True, array_like=True):
    """One rank's part of one tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    box: Box


class AdapterMetadata(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ADAPTER_NAME)]
    config: dict[str, Any]  # as in PEFT's adapter_config.json


class UpdateRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    job: str  # the same for the ranks that push together
    rank: Annotated[int, msgspec.Meta(ge=0)]
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    timeout: Annotated[float, msgspec.Meta(gt=0, le=MAX_SECONDS)]
    place: Place
    shards: list[ShardMetadata] = msgspec.field(name="holdings")
    partial: bool = False  # the weights that are left out stay as they are
    merged: bool = False  # an adapter has been merged into the weights
    adapter: AdapterMetadata | None = None  # the shards are this adapter's

    def __post_init__(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError(f"there is no rank {self.rank} among {self.world_size}")


class Route(msgspec.Struct, frozen=True):
    """From one training rank to one serving rank."""

    rank: int
    name: str
    address: Address
    chunks: list[TransferChunk] = msgspec.field(name="parcels")


class Routes(msgspec.Struct, frozen=True, tag=True):
    dtype: Literal["float16", "bfloat16", "float32"]
    routes: list[Route]


class Done(msgspec.Struct, frozen=True, tag=True):
    version: str


Reply = Routes | Done | Failure


def trainer_name(rank: int) -> str:
    return f"training rank {rank}"


@functools.lru_cache  # so that each is logged once
def note_version(who: str, hostname: str, header: str | None) -> str | None:
    """If the other end's version header differs from ours, logs a warning, and returns it."""
    version = quote(header or FIRST_RELEASE, safe="+!")[:100]  # it goes into a log
    if mismatch := describe_mismatch(who, hostname, None if version == "unknown" else version):
        logging.getLogger("rankwise.comm").warning("Pushing weights between versions: %s", mismatch)
    return mismatch
