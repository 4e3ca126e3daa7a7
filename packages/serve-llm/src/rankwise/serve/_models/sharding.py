"""Which part of a model each rank holds. Shards may be uneven, but are cut only at boundaries that
the model fixes, which is what lets every layout give the same bits."""

import itertools
from dataclasses import dataclass

from rankwise.comm import SetupError
from rankwise.serve._kernels.ops import Heads
from rankwise.serve._models.spec import ExpertsSpec, ModelSpec

MLP_BLOCK = 128
VOCAB_BLOCK = 32


@dataclass(frozen=True)
class ModelShard:
    layers: range
    heads: range
    kv_heads: range  # a KV head is copied to every rank whose heads read it
    mlp: range
    vocab: range
    is_first: bool
    is_last: bool
    experts: range = range(0)  # those that it holds some of
    expert_mlp: range = range(0)  # of each
    shared_mlp: range = range(0)

    def describe(self) -> str:
        parts = {"layers": self.layers, "heads": self.heads, "experts": self.experts}
        return ", ".join(f"{name} {part[0]}-{part[-1]}" for name, part in parts.items() if part)

    def layer_weights(self, spec: ModelSpec) -> int:
        """How many numbers the matrices of its layers hold."""
        attention = 2 * (len(self.heads) + len(self.kv_heads)) * spec.head_size
        mixture = len(self.experts) * len(self.expert_mlp) + len(self.shared_mlp)
        inner = sum(mixture if spec.experts_of(layer) else len(self.mlp) for layer in self.layers)
        return ((2 + spec.gated_mlp) * inner + len(self.layers) * attention) * spec.hidden_size

    def local_heads(self, spec: ModelSpec) -> Heads:
        group = spec.heads // spec.kv_heads
        first, counts = self.heads.start, (len(self.heads), len(self.kv_heads))
        return Heads(*counts, spec.head_size, group, first % group, first, spec.heads)


def shards(
    spec: ModelSpec, tensor_size: int, pipeline_size: int, deals_experts: bool = False
) -> list[list[ModelShard]]:
    """By pipeline stage, then by rank in the stage's tensor group."""
    if pipeline_size > spec.layers:
        raise SetupError(
            f"a pipeline of {pipeline_size} stages needs as many layers, and the model has "
            f"{spec.layers}; lower the pipeline-parallel size"
        )
    if tensor_size > spec.heads:
        raise SetupError(
            f"a tensor group of {tensor_size} ranks needs as many attention heads, and the model "
            f"has {spec.heads}; lower the tensor-parallel size"
        )
    group = spec.heads // spec.kv_heads
    parts = list(
        zip(
            split(spec.heads, tensor_size),
            _split_mlp(spec.mlp_size, tensor_size),
            split(spec.vocab_size, tensor_size, VOCAB_BLOCK),
            _split_experts(spec.experts, tensor_size, deals_experts),
            _split_mlp(spec.experts.shared_size if spec.experts else 0, tensor_size),
            strict=True,
        )
    )
    return [
        [
            ModelShard(
                layers,
                heads,
                range(heads.start // group, (heads.stop - 1) // group + 1),
                mlp,
                vocab,
                is_first=layers.start == 0,
                is_last=layers.stop == spec.layers,
                experts=experts,
                expert_mlp=expert_mlp,
                shared_mlp=shared_mlp,
            )
            for heads, mlp, vocab, (experts, expert_mlp), shared_mlp in parts
        ]
        for layers in stage_layers(spec, pipeline_size)
    ]


def _split_mlp(size: int, ranks: int) -> list[range]:
    """Spare heads go to the first ranks, so spare blocks go to the last."""
    return split(size, ranks, MLP_BLOCK, spare_to_last=True)


def _split_experts(
    experts: ExpertsSpec | None, ranks: int, deals: bool
) -> list[tuple[range, range]]:
    """By rank: which experts, and which part of each. They are dealt out whole, or split."""
    if experts is None:
        return [(range(0), range(0))] * ranks
    if deals:
        dealt = split(experts.count, ranks, spare_to_last=True)
        return [(held, range(experts.size)) for held in dealt]
    return [(range(experts.count if part else 0), part) for part in _split_mlp(experts.size, ranks)]


def split(total: int, parts: int, block: int = 1, spare_to_last: bool = False) -> list[range]:
    """Contiguous ranges of whole blocks, as equal as can be. Only the final block may be short."""
    each, spare = divmod(-(-total // block), parts)
    counts = [each + (index < spare) for index in range(parts)]
    edges = itertools.accumulate(reversed(counts) if spare_to_last else counts, initial=0)
    return [
        range(min(a * block, total), min(b * block, total)) for a, b in itertools.pairwise(edges)
    ]


def stage_layers(spec: ModelSpec, stages: int) -> list[range]:
    """The last stage also computes the logits, so it gets fewer layers."""
    if stages == 1:
        return [range(spec.layers)]
    # Logits are needed for every decoded token and for almost no prompt token: count half.
    layer = spec.weights_of(spec.layers - 1, routed_only=True)
    logits_in_layers = spec.vocab_size * spec.hidden_size / layer / 2
    fair = round((spec.layers + logits_in_layers) / stages - logits_in_layers)
    earlier = spec.layers - min(max(fair, 1), spec.layers - (stages - 1))
    return [*split(earlier, stages - 1), range(earlier, spec.layers)]
