"""Carrying out the faults of one run."""

import collections
import os
import random
import signal
import time
from collections.abc import Callable

from chaos import cluster, family
from chaos.disk import Disk
from chaos.faults import FILLS, HARMS, INTERRUPTS, Fault
from chaos.job import Job, Workload
from chaos.verdict import Strike, Victim

_SIGNALS = {
    "kill": signal.SIGKILL,
    "freeze": signal.SIGSTOP,
    "delay": signal.SIGSTOP,
    "interrupt-worker": signal.SIGINT,
}
# A rank may still note the step that it was in, so one note is no sign of recovery.
_FRESH_STEPS = 2
_COMMITS_BEFORE_A_FAULT = 4  # so that both generations of shards are in use
_STOP_ROUNDS = 20
_NODE_WEIGHT = 5  # against a process, as a victim


class Striker:
    def __init__(
        self, workload: Workload, job: Job, disk: Disk | None, driver: int, client: int | None
    ) -> None:
        self._workload, self._job, self._disk = workload, job, disk
        self._driver, self._client = driver, client
        self._frozen: set[int] = set()
        self._seen: dict[int, list[int]] = collections.defaultdict(list)  # by depth, dead ones too

    def milestone(self, fault: Fault) -> Callable[[], bool]:
        """What must be true before the fault's clock starts."""
        job, name = self._job, fault.milestone
        if name == "struck":
            return lambda: True
        if name == "forked":  # the first worker is there, and the others follow at once
            deepest = len(self._workload.roles) - 1
            return lambda: any(depth == deepest for _, depth in family.tree(self._driver))
        earlier, count = len(job.noted("struck")), 1
        if name == "armed":
            count = earlier + 1
        elif name == "committing":
            count = _COMMITS_BEFORE_A_FAULT
        elif name == "restoring":
            count = len(job.noted(name)) + 1
        elif name == "working" and earlier:
            count = len(job.noted("working")) + _FRESH_STEPS
        return lambda: len(job.noted(name)) >= count

    def strike(self, fault: Fault) -> Strike | None:
        """None if there was nothing to strike."""
        if self._job.noted("ended") or not family.runs(self._driver):
            return None
        self._job.note("striking", fault.action)
        if fault.action in INTERRUPTS:
            strike = self._interrupt(fault)
        elif fault.action in FILLS:
            strike = self._fill(fault)
        elif fault.action == "suspend":
            strike = self._suspend(fault)
        else:
            strike = self._signal(fault)
        self._job.note("struck")
        return strike

    def _interrupt(self, fault: Fault) -> Strike:
        # The driver is this process's child, and leads its group, so its id is still its own.
        (os.killpg if fault.action == "ctrl-c" else os.kill)(self._driver, signal.SIGINT)
        return Strike(fault.action, is_due=not self._job.noted("finished"))

    def _fill(self, fault: Fault) -> Strike:
        assert self._disk is not None
        self._disk.fill()
        if fault.action == "fill-briefly":
            time.sleep(fault.pause)
            self._disk.free()
        return Strike(fault.action)

    def _suspend(self, fault: Fault) -> Strike:
        """All but the client, as `docker pause` would. Ray's cluster is part of the job."""
        # Again and again, since one may fork or wake another before its turn. One that waits in
        # vfork for a stopped child never shows as stopped, and stands still all the same.
        for _ in range(_STOP_ROUNDS):
            running = [pid for pid in self._whole_job() if not family.is_stopped(pid)]
            if not family.send(signal.SIGSTOP, *running):
                break
            time.sleep(0.005)
        time.sleep(fault.pause)
        stopped = [pid for pid in self._whole_job() if pid not in self._frozen]
        random.Random(fault.victim).shuffle(stopped)
        family.send(signal.SIGCONT, *stopped)
        return Strike(fault.action)

    def _whole_job(self) -> list[int]:
        return [pid for pid in family.descendants() if pid != self._client]

    def _signal(self, fault: Fault) -> Strike | None:
        victims = [each for each in self._victims() if each.pid not in self._frozen]
        if fault.action == "interrupt-worker":
            victims = [each for each in victims if not each.is_root and each.role != "node"]
        if not victims:
            return None
        victim = victims[int(fault.victim * len(victims))]
        dependants = [pid for pid, _ in family.tree(victim.pid)]
        if fault.action in HARMS:
            self._job.note("harming", dependants)
        pids = dependants if victim.role == "node" else [victim.pid]
        if not family.send(_SIGNALS[fault.action], *pids):
            return None
        if fault.action == "delay":
            time.sleep(fault.pause)
            family.send(signal.SIGCONT, *pids)
        elif fault.action == "freeze":
            self._frozen.add(victim.pid)
            if victim.is_root or victim.role == "node":
                time.sleep(self._job.plan.timeout + 1)  # nothing can end it but its user
                family.send(signal.SIGKILL, *pids)
        return Strike(fault.action, victim)

    def _victims(self) -> list[Victim]:
        roles, found = self._workload.roles, []
        for pid, depth in family.tree(self._driver):
            if depth < len(roles):
                if pid not in self._seen[depth]:
                    self._seen[depth].append(pid)
                found.append((pid, roles[depth], self._seen[depth].index(pid)))
        if self._job.plan.launcher == "ray":
            ranks = dict(self._job.noted("worker"))
            actors = sorted(filter(cluster.is_actor, ranks), key=ranks.get)
            found += [(pid, "worker", ranks[pid]) for pid in actors]
            nodes = filter(family.runs, self._job.noted("node"))  # by their raylets
            found += [(pid, "node", 0) for pid in nodes] * _NODE_WEIGHT
        return [
            Victim(pid, role, rank, pid == self._driver, self._workload.survives(role, self._job))
            for pid, role, rank in found
        ]
