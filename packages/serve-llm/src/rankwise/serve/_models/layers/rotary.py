"""The table of rotations for rotary position embedding."""

import math
from typing import Any

import torch
from torch import Tensor


def rotation_table(rope: dict[str, Any], head_size: int, positions: int) -> Tensor:
    """[position, head size]: cosines, then sines."""
    # Angles are float32, as they were when the model was trained.
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        frequencies = _slow_down_long_waves(frequencies, rope)
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)


def _slow_down_long_waves(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    """Llama 3's scaling: keeps high frequencies, scales low ones, and blends those between."""
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).nan_to_num(1.0).clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, kept)
