"""Moving a model's weights from the ranks that train it straight to the ranks that serve it."""

from rankwise.comm.runtime.resharding.boxes import (
    Part,
    TransferChunk,
    is_tiled,
    route,
    sizes,
    volume,
)
from rankwise.comm.runtime.resharding.protocol import (
    HEADERS,
    PATH,
    VERSION_HEADER,
    Done,
    Reply,
    Route,
    Routes,
    ShardMetadata,
    UpdateRequest,
    push_mismatch,
    trainer_name,
)
from rankwise.comm.runtime.resharding.push import push_weights
from rankwise.comm.runtime.resharding.transfer import ChunkReceiver
