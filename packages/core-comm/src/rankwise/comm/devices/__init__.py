"""Which accelerators a process may see. Pure functions: nothing here touches a device."""

from rankwise.comm.devices._masks import shared_visible_ids, visible_ids

__all__ = ["shared_visible_ids", "visible_ids"]
