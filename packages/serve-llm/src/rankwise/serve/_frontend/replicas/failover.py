"""What becomes of a replica's choices when it fails.

They go on at once on another, bar one that may be the cause, and so would fail that one too. It
stays with its engine, whose quarantine runs it alone on new workers. If the engine itself is lost,
such choices are put on trial, one at a time, on the next.
"""

import functools

from rankwise.comm.runtime.platform import now
from rankwise.serve._engine.protocol import CancelRequests, EngineReport, TokenUpdate
from rankwise.serve._engine.quarantine import FailedRequests
from rankwise.serve._engine.sequence import caused_by_request, failure_of
from rankwise.serve._frontend.replicas.dispatcher import Dispatcher
from rankwise.serve._frontend.replicas.open_choice import OpenChoice
from rankwise.serve._frontend.replicas.replica import Replica
from rankwise.serve._log import logger


class Failover:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.failed_requests = FailedRequests()  # of all replicas, so that a repeat reaches none

    def on_error(self, replica: Replica, update: TokenUpdate) -> None:
        choice = replica.choices.get(update.id)
        is_loss = update.error == replica.stats.loss  # of the weights, which another may have
        if not is_loss and (culprit := replica.suspects.get(update.id)):
            for engine_id, suspect in replica.suspects.items():
                if suspect and suspect.group is culprit.group:  # its error is no verdict on it
                    replica.suspects[engine_id] = None
            self._reject(culprit, update)
        elif choice and is_loss and replica not in self._dispatcher.candidates():
            self._dispatcher.move(replica, [choice])
        elif choice:
            self._dispatcher.fail([choice], update)

    def on_failed_step(self, replica: Replica, report: EngineReport) -> None:
        known, moving = replica.suspects, []
        replica.suspects = {x: known.get(x) or replica.choices.get(x) for x in report.suspects}
        if not report.is_restarting:
            return
        for engine_id, choice in replica.choices.items():
            if engine_id not in replica.suspects:
                moving.append(choice)
            elif engine_id not in known:  # or it has stayed before
                choice.failed_on.append(replica.index)
                if not choice.stays(report.is_crash):
                    moving.append(choice)
                    cleared = CancelRequests([engine_id], are_innocent=True)
                    choice.on_innocent.append(functools.partial(replica.send, cleared))
        self._dispatcher.move(replica, moving)

    def on_engines_end(self, replica: Replica, cause: Exception, is_lost: bool) -> None:
        """Unless it `is_lost`, it gave up, having used its restarts on its workers."""
        tried = self._dispatcher.on_trial
        culprit = tried if is_lost and tried and tried.replica == replica.index else None
        if culprit:
            logger.error("error: a request was ended: %s", message := caused_by_request(cause))
            self._reject(culprit, failure_of(culprit.request, message))
            for choice in self._dispatcher.open.values():
                choice.clear_of_suspicion()
        choices = list(replica.choices.values())
        suspects = choices if is_lost and not culprit else []
        for choice in suspects:
            choice.failed_on.append(replica.index)
        self._dispatcher.move(replica, choices)
        refund = replica.replace_engine(cause, is_spent=not is_lost)
        if culprit:
            refund()
        for choice in suspects:
            choice.on_guilty.append(refund)

    def _reject(self, culprit: OpenChoice, error: TokenUpdate) -> None:
        """Fails all choices of the culprit's request, wherever they are."""
        assert error.error is not None
        if error.error_field is None:
            self.failed_requests.add(culprit.request, culprit.group.grammars, error.error, now())
        for refund in culprit.on_guilty:
            refund()
        choices = self._dispatcher.open.values()
        self._dispatcher.fail([each for each in choices if each.group is culprit.group], error)
