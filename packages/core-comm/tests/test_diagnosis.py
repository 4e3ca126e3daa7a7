"""Telling a failure's cause from its echoes."""

from rankwise import comm
from rankwise.comm.runtime.failures import Failure, diagnose, root_cause

ECHO, DEATH = comm.PeerLostError("rank 1 left", 1), comm.WorkerDiedError("rank 1 was killed", 1)


def test_the_cause_goes_before_earlier_echoes():
    assert root_cause([ECHO, comm.ClosedError("closed"), DEATH, ValueError()]) is DEATH
    assert root_cause([ECHO, comm.ClosedError("closed")]) is ECHO
    sent = [Failure.of(error, "rank 0") for error in (ECHO, ValueError("bad"))]
    assert root_cause(sent) is sent[1]


def test_a_cause_that_comes_just_after_a_poll_is_not_lost():
    errors = [ECHO]

    def poll(pause):
        seen = errors.copy()
        errors.append(DEATH)
        return seen

    assert diagnose(poll, lambda: DEATH in errors) is DEATH


def test_an_echo_is_given_if_no_cause_comes_in_time():
    assert diagnose(lambda pause: [ECHO], seconds=0.01) is ECHO
