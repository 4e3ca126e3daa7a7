"""Trains a small language model in a pipeline, on the 1F1B schedule, as one compiled graph.

    python examples/pipeline.py --stages 4 --trace trace.json

Each worker holds a stage of the model. A step is one execution of the graph: activations flow to
the last stage, and their gradients flow back. Open the trace in Perfetto to see the schedule.
"""

import argparse
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from rankwise import comm, dag

WIDTH, LAYERS, CONTEXT, ROWS = 64, 4, 32, 4  # ROWS is a microbatch's


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions.weight


class Block(nn.TransformerEncoderLayer):
    def __init__(self) -> None:
        super().__init__(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)

    def forward(self, hidden: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return super().forward(hidden, mask, is_causal=True)


def new_model() -> nn.Sequential:
    torch.manual_seed(0)
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
    return nn.Sequential(Embedding(), *(Block() for _ in range(LAYERS)), head)


def batches(steps: int, microbatches: int) -> Iterator[Tensor]:
    """Runs of a text's bytes, shaped (microbatches, ROWS, CONTEXT + 1)."""
    text = torch.tensor(list(Path(__file__).with_name("lighthouse.txt").read_bytes()))
    runs, generator = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(0)
    for _ in range(steps):
        yield runs[torch.randint(len(runs), (microbatches, ROWS), generator=generator)]


class Stage:
    """Some of the layers. Microbatches go backward in the order in which they went forward."""

    def __init__(self, microbatches: int) -> None:
        self.microbatches = microbatches
        self.in_flight: deque[tuple[Tensor, Tensor]] = deque()  # each one's input and output
        self.most_in_flight, self.loss = 0, 0.0

    def load(self, layers: nn.Sequential) -> None:
        torch.set_num_threads(1)  # sums depend on it, so it must not follow the number of stages
        self.layers = layers
        self.optimiser = torch.optim.AdamW(layers.parameters(), lr=3e-3)

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        outputs = self.layers(inputs.requires_grad_(inputs.is_floating_point()))
        if labels is not None:
            loss = nn.functional.cross_entropy(outputs.flatten(0, 1), labels.flatten())
            outputs = loss / self.microbatches
            self.loss += outputs.item()
        self.in_flight.append((inputs, outputs))
        self.most_in_flight = max(self.most_in_flight, len(self.in_flight))
        return outputs.detach()

    def backward(self, incoming: Tensor, is_last: bool) -> Tensor | None:
        """`incoming` is the gradient of this stage's output or, in the last stage, the loss."""
        inputs, outputs = self.in_flight.popleft()
        outputs.backward(None if is_last else incoming)
        return inputs.grad

    def step(self, _after: object) -> float:
        self.optimiser.step()
        self.optimiser.zero_grad()
        loss, self.loss = self.loss, 0.0
        return loss


def one_f_one_b(stage: int, stages: int, microbatches: int) -> list[tuple[str, int]]:
    """A stage's order. It holds the activations of `stages - stage` microbatches at most."""
    ahead, order = stages - 1 - stage, []
    for index in range(microbatches + ahead):
        if index < microbatches:
            order.append(("forward", index))
        if index >= ahead:
            order.append(("backward", index - ahead))
    return order


def bind_step(stages: list, microbatches: int) -> dag.MultiOutputNode:
    """An actor runs its methods in bind order, so each stage's are bound in its 1F1B order."""
    last, nodes = len(stages) - 1, {}
    orders = [deque(one_f_one_b(at, len(stages), microbatches)) for at in range(len(stages))]
    with dag.InputNode() as inp:
        # The arguments are each microbatch's tokens, and then each one's labels.
        nodes.update({("forward", -1, index): inp[index] for index in range(microbatches)})
        while any(orders):
            for at, (stage, order) in enumerate(zip(stages, orders, strict=True)):
                if not order:
                    continue
                kind, index = order[0]
                if kind == "forward":
                    source = ("forward", at - 1, index)
                    more = inp[microbatches + index] if at == last else None
                else:
                    source = ("forward", at, index) if at == last else ("backward", at + 1, index)
                    more = at == last
                if source in nodes:  # or else the neighbour has yet to get there
                    nodes[kind, at, index] = getattr(stage, kind).bind(nodes[source], more)
                    order.popleft()
        ends = [nodes["backward", at, microbatches - 1] for at in range(len(stages))]
        return dag.MultiOutputNode([s.step.bind(end) for s, end in zip(stages, ends, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stages", type=int, default=2, choices=range(1, LAYERS + 1))
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save", help="a file for the model's state dict")
    parser.add_argument("--trace", help="a file for the stages' timelines")
    options = parser.parse_args()
    if options.microbatches < 1:
        parser.error("--microbatches must be at least 1")

    model, count = new_model(), options.stages
    cuts = [0, *(1 + LAYERS * at // count for at in range(1, count)), len(model)]
    with comm.WorkerGroup(count) as group:
        handles = group.create(Stage, options.microbatches)
        for at, handle in enumerate(handles):
            handle.execute(Stage.load, model[cuts[at] : cuts[at + 1]])
        graph = bind_step([dag.actor(handle) for handle in handles], options.microbatches)
        with dag.compile(graph, trace=options.trace) as compiled:
            for step, batch in enumerate(batches(options.steps, options.microbatches)):
                losses = compiled.execute(*batch[..., :-1], *batch[..., 1:]).get()
                print(f"step {step}: loss {losses[-1]:.4f}")
        held = [handle.execute(lambda stage: stage.most_in_flight) for handle in handles]
        print(f"microbatches held at once, by stage: {held}")
        if options.save:
            parts = [handle.execute(lambda stage: stage.layers.state_dict()) for handle in handles]
            torch.save({name: each for part in parts for name, each in part.items()}, options.save)


if __name__ == "__main__":
    main()
