"""Which replica has each open choice, and which choices wait for one."""

import itertools
from collections.abc import Callable, Collection

from msgspec.structs import replace

from rankwise.serve._engine.protocol import AddRequests, CancelRequests, TokenUpdate
from rankwise.serve._frontend.engine_client import Listener
from rankwise.serve._frontend.replicas.open_choice import OpenChoice
from rankwise.serve._frontend.replicas.replica import Replica
from rankwise.serve._frontend.replicas.routing import block_hashes, route
from rankwise.serve._frontend.replicas.shared_state import SharedState


class Dispatcher:
    """Not thread-safe. Call `dispatch` after whatever may let a waiting choice go on."""

    def __init__(
        self, replicas: list[Replica], candidates: Callable[[], list[Replica]], shared: SharedState
    ) -> None:
        self._replicas, self.candidates, self._shared = replicas, candidates, shared
        # All by the frontend's ids.
        self.open: dict[int, OpenChoice] = {}
        self.waiting: dict[int, OpenChoice] = {}  # for a replica
        self.held: dict[int, OpenChoice] = {}  # by a pause
        self.is_paused = False
        self.on_trial: OpenChoice | None = None  # the one suspicious choice that was sent out
        self._engine_ids = itertools.count()

    def add(self, command: AddRequests, listener: Listener) -> None:
        queue = self.held if self.is_paused else self.waiting
        for request in command.requests:
            self.open[request.id] = queue[request.id] = OpenChoice(request, command, listener)
            self._shared.hold(request.adapter)

    def resume(self) -> None:
        self.waiting.update(self.held)
        self.is_paused, self.held = False, {}

    def dispatch(self) -> None:
        if not (self.waiting and (candidates := self.candidates())):
            return
        prompt, hashes = None, list[int]()
        commands: dict[tuple[Replica, int], AddRequests] = {}  # for each client's request
        for choice in sorted(self.waiting.values(), key=lambda each: not each.is_suspicious):
            if not (replicas := self._allowed(choice, candidates)):
                continue
            if choice.is_suspicious:
                self.on_trial = choice
            if choice.request.prompt is not prompt:
                prompt, hashes = choice.request.prompt, block_hashes(choice.request)
            loads, tokens = [each.load for each in replicas], len(prompt) + len(choice.output)
            index, choice.pending_tokens = route(loads, hashes, tokens)
            replica = replicas[index]
            choice.replica, choice.engine_id = replica.index, next(self._engine_ids)
            replica.choices[choice.engine_id] = self.waiting.pop(choice.request.id)
            key, empty = (replica, id(choice.group)), AddRequests([], choice.group.grammars)
            commands.setdefault(key, empty).requests.append(choice.engine_request())
        for (replica, _), command in commands.items():
            replica.send(command)

    def _allowed(self, choice: OpenChoice, candidates: list[Replica]) -> list[Replica]:
        if trial := self.on_trial:  # nothing joins it, or its engine's end would prove nothing
            others = [replica for replica in candidates if replica.index != trial.replica]
            return [] if choice.is_suspicious else others
        if not choice.is_suspicious:
            return candidates
        # A new engine, if one is coming. Another would be put at risk, or be dead already.
        last = self._replicas[choice.failed_on[-1]]
        if last.state == "replacing":
            return []
        return [last] if last in candidates else candidates

    def deliver(self, replica: Replica, choice: OpenChoice, update: TokenUpdate) -> None:
        choice.output.append(update.token)
        replica.load.pending_tokens -= choice.pending_tokens
        choice.pending_tokens = 0
        if choice.failed_on:
            choice.clear_of_suspicion()
            self._end_trial(choice)
        if update.finish_reason:
            self._unassign(choice)
            self._forget(choice)
        update.id, update.replica = choice.request.id, replica.index
        choice.listener(update)

    def fail(self, choices: Collection[OpenChoice], error: TokenUpdate) -> None:
        self.cancel(choices)
        for choice in choices:
            choice.listener(replace(error, id=choice.request.id))

    def cancel(self, choices: Collection[OpenChoice]) -> None:
        self._withdraw(choices)
        for choice in choices:
            self._forget(choice)

    def move(self, replica: Replica, choices: Collection[OpenChoice]) -> None:
        """They go ahead of those that wait."""
        self._withdraw(choices)
        replica.moved_choices += len(choices)
        self.waiting = {choice.request.id: choice for choice in choices} | self.waiting

    def _withdraw(self, choices: Collection[OpenChoice]) -> None:
        for replica in self._replicas:
            if ids := [each.engine_id for each in choices if each.replica == replica.index]:
                replica.send(CancelRequests(ids))
        for choice in choices:
            self._unassign(choice)

    def _unassign(self, choice: OpenChoice) -> None:
        if choice.replica is not None:
            replica, choice.replica = self._replicas[choice.replica], None
            del replica.choices[choice.engine_id]
            replica.load.sequences -= 1
            replica.load.pending_tokens -= choice.pending_tokens
        self._end_trial(choice)

    def _end_trial(self, choice: OpenChoice) -> None:
        if choice is self.on_trial:
            self.on_trial = None

    def _forget(self, choice: OpenChoice) -> None:
        if self.open.pop(choice.request.id, None):
            self.waiting.pop(choice.request.id, None)
            self.held.pop(choice.request.id, None)
            self._shared.release(choice.request.adapter)
