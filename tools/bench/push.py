"""From new weights in a trainer to the first token that a server draws from them.

A push, beside saving a checkpoint and restarting the server on it.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from benchkit import PLAIN_FLAGS, against, describe_machine, print_table
from rankwise import comm
from testkit.models import SMOL
from testkit.pushes import KEY, join_ranks
from testkit.servers import serving

# The training ranks, how they hold the model, what they train, and the server's flags.
CASES = {
    "One rank to one": (1, "plain", "all", ()),
    "DDP on 2 to `-tp 2`": (2, "ddp", "all", ("-tp", "2")),
    "FSDP2 on 2 to `-tp 2 -pp 2`": (2, "fsdp", "all", ("-tp", "2", "-pp", "2")),
    "The last 4 layers, DDP on 2 to `-tp 2`": (2, "ddp", "some", ("-tp", "2")),
    "An adapter of rank 16, DDP on 2 to `-tp 2`": (2, "ddp", "adapter", ("-tp", "2")),
}
ADAPTER = "policy"


class Trainer:
    """One rank, with the model in float32 as an optimiser wants it."""

    def __init__(self, name: str, strategy: str, trained: str) -> None:
        import peft
        import transformers
        from torch.distributed.fsdp import fully_shard

        transformers.utils.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.network = self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32
        )
        self.trained = trained
        if trained == "some":
            self.network.requires_grad_(False).model.layers[-4:].requires_grad_(True)
        elif trained == "adapter":
            config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            self.network = self.model = peft.get_peft_model(self.network, config)
        if strategy == "ddp":
            self.model = torch.nn.parallel.DistributedDataParallel(self.network)
        elif strategy == "fsdp":
            for block in (*self.network.model.layers, self.network):
                fully_shard(block)

    def push(self, url: str) -> str:
        options = {"all": {}, "some": {"partial": True}, "adapter": {"adapter": ADAPTER}}
        return comm.push_weights(self.model, url, KEY, **options[self.trained])

    def save(self, folder: Path) -> None:
        """In the server's dtype, which halves what is written and read."""
        if self.trained == "adapter":
            self.network.save_pretrained(folder, is_main_process=torch.distributed.get_rank() == 0)
            return
        halves = {name: each.bfloat16() for name, each in self.network.state_dict().items()}
        del halves["lm_head.weight"]  # it is tied
        whole = {n: w.full_tensor() if hasattr(w, "full_tensor") else w for n, w in halves.items()}
        if torch.distributed.get_rank() == 0:
            self.network.save_pretrained(folder, state_dict=whole)


@contextmanager
def timed(times: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    times.append(time.perf_counter() - start)


def first_token(server: Any, trained: str) -> Any:
    model = ADAPTER if trained == "adapter" else server.name
    options = {"model": model, "max_tokens": 1, "logprobs": 1, "temperature": 0}
    return server.complete("The capital of France is", **options)


def measure(case: str, rounds: int) -> tuple[float, float, float]:
    """The medians of all pushes, of each server's third, and of the restarts."""
    (ranks, strategy, trained, layout), pushes, restarts = CASES[case], [], []
    flags = (*layout, "--dtype", "bfloat16", "--weights-key", KEY, *PLAIN_FLAGS)
    with (
        tempfile.TemporaryDirectory() as scratch,
        comm.WorkerGroup(ranks, launcher="mp") as group,
        ExitStack() as running,
    ):
        join_ranks(group, scratch)
        trainers = group.create(Trainer, SMOL, strategy, trained)
        folder = Path(scratch, "checkpoint")
        restarted: tuple[object, ...] = (folder,)
        if trained == "adapter":
            flags += ("--enable-lora",)
            restarted = (SMOL, "--lora-modules", f"{ADAPTER}={folder}")
        trainers[0].execute(lambda trainer: trainer.tokenizer.save_pretrained(folder))

        def on_all(method: Any, *arguments: object) -> None:
            for call in [each.execute_async(method, *arguments) for each in trainers]:
                call.result()

        server = running.enter_context(serving(SMOL, *flags))
        for _ in range(rounds):
            for _ in range(3):
                with timed(pushes):
                    on_all(Trainer.push, server.url)
                    pushed = first_token(server, trained)
            running.close()  # untimed: a new server could start while the old one ends
            with timed(restarts):
                on_all(Trainer.save, folder)
                server = running.enter_context(serving(*restarted, *flags))
                loaded = first_token(server, trained)
            assert pushed.choices == loaded.choices
    return statistics.median(pushes), statistics.median(pushes[2::3]), statistics.median(restarts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="only the cases whose names have this")
    options, rows = parser.parse_args(), []
    for case in (name for name in CASES if options.only in name):
        push, third, restart = measure(case, options.rounds)
        ratio = against(restart / push, least=10)
        rows.append([case, f"{push:.2f}", f"{restart:.1f}", ratio, f"{third:.2f}"])
    header = ["Trainer to server", "Push", "Save and restart", "Ratio", "Third push"]
    print_table(f"Seconds to the first token, on {describe_machine()}", header, rows)


if __name__ == "__main__":
    main()
