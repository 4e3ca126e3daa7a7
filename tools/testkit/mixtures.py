"""A mixture of experts in compressed-tensors' format."""

import functools

import torch
from safetensors.torch import load_file, save_file

from testkit.models import checkpoint_of, one_thread, tiny_config


@functools.cache
@one_thread()
def compressed_mixture(preset, routers_too=False):
    """A folder that compressed-tensors packed, and one with the weights as it unpacks them."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    heads = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
    sizes = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 128}
    written = tiny_config("qwen2_moe", num_hidden_layers=2, num_experts=5, **heads, **sizes)
    packed, unpacked = checkpoint_of(written), checkpoint_of(written)
    weights = load_file(packed / "model.safetensors")
    matrices = [key for key, x in weights.items() if x.dim() == 2 and ".layers." in key]
    model = _linear_layers({key: weights.pop(key) for key in matrices})
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    ignore = [] if routers_too else ["re:.*mlp.gate$", "re:.*shared_expert_gate$"]
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore)
    ct.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.view(*layer.weight_scale.shape, -1)
            layer.weight_scale.copy_(calculate_qparams(*groups.aminmax(dim=2), scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(weights | model.state_dict(), packed / "model.safetensors")
    compressor.update_config(packed)
    compressor.decompress_model(model)
    state = model.state_dict()
    weights |= {key: state[key].float() for key in matrices}
    save_file(weights, unpacked / "model.safetensors")
    return packed, unpacked


def _linear_layers(matrices):
    """compressed-tensors packs only Linear layers, and transformers keeps experts in none."""
    root = torch.nn.Module()
    for key, matrix in matrices.items():
        *parents, name, _ = key.split(".")
        owner = root
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, torch.nn.Module())
            owner = getattr(owner, parent)
        owner.add_module(name, torch.nn.Linear(*matrix.shape[::-1], bias=False))
        getattr(owner, name).weight.data = matrix.clone()
    return root.requires_grad_(False)
