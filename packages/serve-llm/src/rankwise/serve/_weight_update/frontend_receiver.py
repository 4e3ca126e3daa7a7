"""Receiving from the training ranks in the frontend's own process."""

from collections.abc import Sequence
from typing import Any

from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.resharding import BoxedTensor, ChunkReceiver, Part, Route, Routes, route
from rankwise.serve._weight_update.protocol import StartPush


def open_receiver(
    push: StartPush,
    wanted: Sequence[Part],
    targets: Sequence[BoxedTensor],
    dtype: Any,
    silence_seconds: float,
) -> tuple[ChunkReceiver, list[Routes]]:
    """Each wanted part goes to its target. The routes are by training rank."""
    here, places = Place.here(), push.places
    chunks = route(push.held, [wanted], lambda sender, _: places[sender].shares_memory_with(here))
    senders = {rank: (places[rank], own) for rank, (own,) in enumerate(chunks) if own}
    receiver = ChunkReceiver(targets, senders, silence_seconds)
    routes = [Routes(dtype, []) for _ in places]
    for rank, (_, own) in senders.items():
        routes[rank].routes.append(Route(0, "the server", receiver.addresses[rank], own))
    return receiver, routes
