"""`push_weights`: a training rank's side of a push."""

import contextlib
import secrets

from torch import distributed

from rankwise.comm._errors import ClosedError, PeerLostError
from rankwise.comm.runtime.failures import DEFAULT_TIMEOUT_SECONDS, Deadline
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.rendezvous import call_store
from rankwise.comm.runtime.resharding.client import PushClient
from rankwise.comm.runtime.resharding.local_shards import held_shards
from rankwise.comm.runtime.resharding.payload import ModelOrState, payload_of
from rankwise.comm.runtime.resharding.protocol import MAX_SECONDS, Done, Routes, UpdateRequest
from rankwise.comm.runtime.resharding.transfer import sending


def push_weights(
    model: ModelOrState,
    url: str,
    key: str,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    partial: bool = False,
    adapter: str | None = None,
) -> str:
    """Gives the server at `url` these weights. Returns once it answers with them.

    If torch.distributed is initialised, every rank must call this. `model` is a plain, DDP or
    FSDP2 module or its state dict, named as in the server's checkpoint. `key` is the server's
    --weights-key. The result is the new version, as responses give it in `system_fingerprint`.

    With `partial`, the weights that are left out stay as they are; of a module, those that need
    no gradient are left out. A PEFT model's adapter is merged into the weights or, if `adapter`
    gives it a name for requests to use, pushed alone.
    """
    if not 0 < timeout <= MAX_SECONDS:
        raise ValueError(f"timeout must be above 0 and at most {MAX_SECONDS:g} s, not {timeout!r}")
    payload = payload_of(model, partial, adapter)
    held, deadline = held_shards(payload.state), Deadline(timeout)
    with contextlib.closing(PushClient(url, key, timeout)) as server:
        place, shards = Place.here(server.host), [shard for shard, _ in held]
        kind = payload.partial, payload.merged, payload.adapter
        server.send(UpdateRequest(*_identity(timeout), timeout, place, shards, *kind))
        plan = server.reply()
        assert isinstance(plan, Routes)
        with contextlib.ExitStack() as channels:
            boxed = [(shard.box, tensor) for shard, tensor in held]
            try:
                channels.enter_context(sending(boxed, plan, deadline))
            except (PeerLostError, ClosedError):
                server.raise_cause()
                raise
            done = server.reply()
    assert isinstance(done, Done)
    return done.version


def _identity(timeout: float) -> tuple[str, int, int]:
    """The job's name, this rank and the world size.

    The server waits for the ranks, with no collective, so `timeout` holds under any backend. The
    ranks need only agree on a name, and take the first one that is written to their store.
    """
    name = secrets.token_hex(16)
    if not distributed.is_initialized():
        return name, 0, 1
    store = distributed.distributed_c10d._get_default_store()
    agreed = call_store(timeout, store.compare_set, "rankwise/push", "", name)
    return agreed.decode(), distributed.get_rank(), distributed.get_world_size()
