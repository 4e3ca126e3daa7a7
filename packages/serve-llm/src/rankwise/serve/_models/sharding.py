"""Which part of a model each rank holds. Shards may be uneven, but are cut only at boundaries that
the model fixes, which is what lets every layout give the same bits."""

import itertools
from dataclasses import dataclass

from rankwise.comm import SetupError
from rankwise.serve._kernels.ops import Heads
from rankwise.serve._models.spec import ModelSpec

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

    def describe(self) -> str:
        return f"layers {self.layers[0]}-{self.layers[-1]}, heads {self.heads[0]}-{self.heads[-1]}"

    def local_heads(self, spec: ModelSpec) -> Heads:
        group = spec.heads // spec.kv_heads
        return Heads(
            len(self.heads), len(self.kv_heads), spec.head_size, group, self.heads.start % group
        )


def shards(spec: ModelSpec, tensor_size: int, pipeline_size: int) -> list[list[ModelShard]]:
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
    # Spare heads go to the first ranks, so spare MLP blocks go to the last.
    parts = list(
        zip(
            split(spec.heads, tensor_size),
            split(spec.mlp_size, tensor_size, MLP_BLOCK, spare_to_last=True),
            split(spec.vocab_size, tensor_size, VOCAB_BLOCK),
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
            )
            for heads, mlp, vocab in parts
        ]
        for layers in stage_layers(spec, pipeline_size)
    ]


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
    logits_in_layers = spec.vocab_size * spec.hidden_size / spec.layer_weights / 2
    fair = round((spec.layers + logits_in_layers) / stages - logits_in_layers)
    earlier = spec.layers - min(max(fair, 1), spec.layers - (stages - 1))
    return [*split(earlier, stages - 1), range(earlier, spec.layers)]
