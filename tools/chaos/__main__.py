"""Runs a fault for each seed, and prints a line on each. The status is 1 if any went wrong."""

import argparse
import collections
import gc
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from chaos import family, trial
from chaos.faults import Fault
from chaos.job import Workload
from chaos.verdict import Outcome, complaints

_workloads: dict[str, Workload] = {}


def main() -> int:
    parser = argparse.ArgumentParser("tools/chaos/run", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", help="the seeds to run")
    parser.add_argument("--faults", type=int, default=12, help="or else this many in a row")
    parser.add_argument("--first", type=int, default=0, help="from this seed on")
    parser.add_argument("--jobs", type=int, default=4, help="how many run at once")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.faults)
    if not seeds or options.jobs < 1:
        parser.error("--faults and --jobs must be at least 1")
    faults = list(map(Fault.of, seeds))
    for name in {fault.workload for fault in faults}:
        _workloads[name] = importlib.import_module(f"chaos.workloads.{name}").prepare()
    gc.freeze()  # or a collection in each fork would copy all that was imported

    endings: collections.Counter[str] = collections.Counter()
    forking = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(options.jobs, forking, family.die_with_parent) as pool:
        for outcome, log in pool.map(_run, faults):
            endings[ending := _ending(outcome)] += 1
            print(f"{outcome.fault}, {outcome.fault.action} {outcome.victim}: {ending}", flush=True)
            if found := complaints(outcome):
                print(*(f"  {complaint}" for complaint in found), sep="\n", flush=True)
                print(f"What seed {outcome.fault.seed} printed:\n{log}", file=sys.stderr)
    gc.unfreeze()
    print(f"{len(faults)} faults:", ", ".join(f"{n} {each}" for each, n in endings.most_common()))
    return 1 if endings["FAILED"] else 0


def _run(fault: Fault) -> tuple[Outcome, str]:
    return trial.run(_workloads[fault.workload], fault)


def _ending(outcome: Outcome) -> str:
    if complaints(outcome):
        return "FAILED"
    if outcome.is_finished:
        return "finished"
    return "ended with the driver" if outcome.victim.is_root else "named the victim"


if __name__ == "__main__":
    sys.exit(main())
