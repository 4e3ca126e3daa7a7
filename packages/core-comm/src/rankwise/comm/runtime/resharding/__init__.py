"""Moving a model's weights from the ranks that train it straight to the ranks that serve it."""

from .boxes import Part, TransferChunk, is_tiled, route, sizes, volume, within
from .local_shards import held_shards
from .payload import ModelOrState, Payload, is_peft, payload_of
from .protocol import (
    HEADERS,
    PATH,
    VERSION_HEADER,
    AdapterMetadata,
    Done,
    Reply,
    Route,
    Routes,
    ShardMetadata,
    UpdateRequest,
    note_version,
    trainer_name,
)
from .push import push_weights
from .transfer import BoxedTensor, ChunkReceiver, ChunkSender
