"""Errors between processes, finding a failure's cause, and deadlines."""

from rankwise.comm._errors import describe, encodable, name_ranks, unless_interrupted

from .deadlines import DEFAULT_TIMEOUT_SECONDS, PAUSE_SECONDS, Deadline, check_timeout, wait_until
from .diagnosis import diagnose, root_cause
from .failure import Failure
