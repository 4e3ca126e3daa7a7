"""The places in a rank's layers where LoRA adapters add to a linear layer."""

from collections.abc import Mapping
from typing import NamedTuple

from rankwise.serve._adapter import AdapterWeights, LowRank
from rankwise.serve._kernels.ops import AdapterSlots, Ops


class _Site(NamedTuple):
    slots: AdapterSlots
    layer: int
    inputs: slice
    outputs: Mapping[str, slice]


class AdapterSites:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._sites: list[_Site] = []

    def add(self, layer: int, inputs: slice, **outputs: slice) -> AdapterSlots | None:
        """Takes this rank's outputs of each linear layer in a stack. None without LoRA."""
        if not self._ops.storage.adapter_slots:
            return None
        widths = [part.stop - part.start for part in (inputs, *outputs.values())]
        slots = self._ops.adapter_slots(widths[0], widths[1:])
        self._sites.append(_Site(slots, layer, inputs, outputs))
        return slots

    def write(self, slot: int, adapter: AdapterWeights) -> None:
        for site in self._sites:
            given = adapter.get(site.layer, {})
            parts = [
                LowRank(whole.a[:, site.inputs], whole.b[rows], whole.scale)
                if (whole := given.get(role))
                else None
                for role, rows in site.outputs.items()
            ]
            self._ops.write_adapter(site.slots, slot, parts)
