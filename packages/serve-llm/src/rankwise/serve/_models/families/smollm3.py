"""SmolLM3: Llama in which some layers don't rotate."""

from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.llama import LLAMA, windows_by_layer
from rankwise.serve._models.spec import ModelSpec


def _spec(config: Any) -> ModelSpec:
    spec = LLAMA.spec_of(config)
    # Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
    ropes = tuple(spec.rope if config.no_rope_layers[i] else None for i in range(spec.layers))
    return replace(spec, layer_ropes=ropes, windows=windows_by_layer(config))


SMOLLM3 = replace(LLAMA, architecture="SmolLM3ForCausalLM", model_type="smollm3", spec_of=_spec)
