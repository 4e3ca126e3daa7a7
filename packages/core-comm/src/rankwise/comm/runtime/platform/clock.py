"""The clock that every deadline counts on.

It stands still while this process is suspended, as by `scontrol suspend` or `docker pause`: a rank
is not late for a time in which nobody ran. A suspension counts for 0.2 s at most. Each process has
its own readings, so never send one to another.
"""

from rankwise.comm._native import now

__all__ = ["now"]
