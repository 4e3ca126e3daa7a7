"""Runs a workload under each seed's faults, and prints a line on each run as it ends.

The status is 1 if any went wrong, or else 3 if this machine could not run them all.
"""

import argparse
import functools
import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait

from chaos import cluster, disk, family, tally, trial, verdict
from chaos.faults import Plan
from chaos.job import Workload
from chaos.tally import Report

_SEEDS_TO_SEARCH = 100_000
# After so many runs in a row without a strike, more would be in vain.
_MOST_EMPTY_RUNS = 20


def main() -> int:
    parser = argparse.ArgumentParser("tools/chaos/run", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", help="the seeds to run")
    parser.add_argument("--faults", type=int, default=24, help="or else run until so many landed")
    parser.add_argument("--first", type=int, default=0, help="from this seed on")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        help="only seeds with this workload, launcher or fault; can be repeated",
    )
    parser.add_argument("--jobs", type=int, default=4, help="how many run at once")
    options = parser.parse_args()
    if options.faults < 1 or options.jobs < 1:
        parser.error("--faults and --jobs must be at least 1")
    seeds = options.seeds or range(options.first, options.first + _SEEDS_TO_SEARCH)
    plans = (plan for plan in map(Plan.of, seeds) if set(options.only) <= plan.words)
    if not (first := next(plans, None)):
        parser.error(f"no seed has {' and '.join(options.only)}")

    os.environ.pop("RAY_ADDRESS", None)  # never a cluster that the developer happens to use
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    wanted = None if options.seeds else options.faults
    reports: list[Report] = []
    start = time.monotonic()
    try:
        for report in _run_all(itertools.chain([first], plans), wanted, options.jobs):
            reports.append(report)
            progress = f"[{tally.strikes(reports)} faults, {time.monotonic() - start:.0f} s]"
            print(progress, report, flush=True)
            if report.log:
                print(f"What seed {report.plan.seed} printed:\n{report.log}", file=sys.stderr)
    finally:
        print(tally.summary(reports), flush=True)
    if tally.seeds_with("FAILED", reports):
        return 1
    return (
        3 if tally.seeds_with("NOT RUN", reports) or tally.strikes(reports) < (wanted or 0) else 0
    )


def _run_all(plans: Iterator[Plan], wanted: int | None, jobs: int) -> Iterator[Report]:
    """Each in a process of its own, until the plans run out or `wanted` faults have landed."""
    running: dict[Connection, Plan] = {}
    landed = empty_runs = 0
    while True:
        expected = landed + sum(len(plan.faults) for plan in running.values())
        needs_more = wanted is None or (expected < wanted and empty_runs < _MOST_EMPTY_RUNS)
        if needs_more and len(running) < jobs and (plan := next(plans, None)):
            running[_start(plan)] = plan
            continue
        if not running:
            return
        for pipe in wait(running):
            plan = running.pop(pipe)
            with pipe:
                try:
                    report = pipe.recv()
                except EOFError:
                    report = Report(plan, "FAILED", story="the trial's own process died")
            landed += len(report.actions)
            empty_runs = 0 if report.actions else empty_runs + 1
            yield report


@functools.cache
def _workload(name: str, launcher: str) -> Workload:
    if launcher == "ray":
        cluster.prepare()
    workload = importlib.import_module(f"chaos.workloads.{name}").prepare()
    gc.freeze()  # or a collection in each fork would copy all that was imported
    return workload


def _start(plan: Plan) -> Connection:
    workload = _workload(plan.workload, plan.launcher)
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe(duplex=False)

    def run() -> None:
        family.die_with_parent(signal.SIGTERM)  # which lets it end what it started
        theirs.send(_report(workload, plan))

    with theirs:
        forking.Process(target=run, daemon=True).start()
    return ours


def _report(workload: Workload, plan: Plan) -> Report:
    try:
        outcome, log = trial.run(workload, plan)
    except disk.Unavailable as reason:
        return Report(plan, "NOT RUN", story=str(reason))
    except Exception:
        return Report(plan, "FAILED", story="the tool itself failed", log=traceback.format_exc())
    complaints = verdict.complaints(outcome)
    return Report(
        outcome.plan,
        verdict.ending(outcome),
        [strike.action for strike in outcome.strikes],
        ", ".join(map(str, outcome.strikes)) or "nothing landed",
        complaints,
        log if complaints else "",
        sum(os.times()[:4]),
    )


if __name__ == "__main__":
    sys.exit(main())
