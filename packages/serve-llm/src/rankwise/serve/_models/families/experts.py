"""The two ways in which the weights of a mixture of experts are named."""

from rankwise.serve._models.families.family import ParameterName

MLP = "model.layers.{}.mlp"


def separate_experts(
    mixture: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, str]:
    """As most checkpoints are published: three matrices for each expert."""
    modules = {"expert_gate": gate, "expert_up": up, "expert_down": down}
    return {role: f"{mixture}.experts.{{}}.{module}" for role, module in modules.items()}


def fused_experts(mixture: str) -> dict[str, str]:
    """As transformers holds a model in memory: two tensors for all the experts of a layer."""
    return {
        "experts_gate_up": ParameterName(f"{mixture}.experts.gate_up_proj"),
        "experts_down": ParameterName(f"{mixture}.experts.down_proj"),
    }
