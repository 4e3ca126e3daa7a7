"""The clock that every deadline uses.

It stops while this process is suspended, as by `scontrol suspend` or `docker pause`, so that a
suspended job doesn't time out. A suspension counts for 0.2 s at most. Readings can't be compared
between processes.
"""

from rankwise.comm._native import now as now
