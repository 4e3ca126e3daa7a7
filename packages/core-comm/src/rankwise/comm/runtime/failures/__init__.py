"""Errors between processes, finding a failure's cause, and deadlines."""

from rankwise.comm._errors import describe, encodable, name_ranks, unless_interrupted
from rankwise.comm.runtime.failures.deadlines import (
    DEFAULT_TIMEOUT_SECONDS,
    PAUSE_SECONDS,
    Deadline,
    check_timeout,
    wait_until,
)
from rankwise.comm.runtime.failures.diagnosis import diagnose, root_cause
from rankwise.comm.runtime.failures.failure import Failure
