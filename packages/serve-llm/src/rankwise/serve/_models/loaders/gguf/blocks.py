"""GGUF's quantised types: from their blocks of bytes to codes and scales, with no value changed."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankwise.serve._kernels import _native
from rankwise.serve._kernels._native import GROUP
from rankwise.serve._kernels.quantized import Coding, Format, Rows, touched

Bytes = NDArray[np.uint8]

_SUPERBLOCK = 256


@dataclass(frozen=True)
class BlockType:
    """A block has the weights of one span."""

    number: int
    bytes: int
    format: Format


def _k_quant(coding: Coding) -> Format:
    return Format(coding, 0, _SUPERBLOCK, subscales=1, has_mins=True, has_submins=True)


BLOCK_TYPES = {
    "Q8_0": BlockType(8, 34, Format(Coding.INT8, 128, GROUP)),
    "Q4_0": BlockType(2, 18, Format(Coding.INT4, 8, GROUP)),
    "Q4_1": BlockType(3, 20, Format(Coding.INT4, 0, GROUP, has_mins=True)),
    "Q5_0": BlockType(6, 22, Format(Coding.INT5, 16, GROUP)),
    "Q5_1": BlockType(7, 24, Format(Coding.INT5, 0, GROUP, has_mins=True)),
    "Q4_K": BlockType(12, 144, _k_quant(Coding.INT4)),
    "Q5_K": BlockType(13, 176, _k_quant(Coding.INT5)),
    "Q6_K": BlockType(14, 210, Format(Coding.INT6, 32, _SUPERBLOCK, subscales=2)),
    "IQ4_NL": BlockType(20, 18, Format(Coding.NONLINEAR4, 128, GROUP)),
    "IQ4_XS": BlockType(23, 136, Format(Coding.NONLINEAR4, 128, _SUPERBLOCK, subscales=1)),
}
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def unpack(kind: BlockType, blocks: Bytes, inputs: range) -> Rows:
    """`blocks` is [row, block, byte], and has the blocks that `inputs` touch."""
    form, (rows, count, _) = kind.format, blocks.shape
    codes = np.empty((rows, count * form.span), np.uint8)
    _native.unpack_gguf(kind.number, blocks, codes)
    halves = torch.from_numpy(blocks).view(torch.float16)
    scales, mins, subscales, submins = halves[..., 0], None, None, None
    if form.has_submins:
        mins, (subscales, submins) = halves[..., 1], _six_bit_pairs(blocks)
    elif form.has_mins:
        mins = -halves[..., 1]
    elif form.coding == Coding.INT6:
        scales, subscales = halves[..., -1], blocks[..., 192:208]
    elif form.subscales:
        subscales = _six_bit_scales(blocks)
    skipped, groups = inputs.start % form.span // GROUP, len(touched(inputs, GROUP))

    def in_groups(values: Bytes, each: int) -> Tensor:
        whole = torch.from_numpy(values).flatten(1)
        return whole.narrow(1, skipped * each, groups * each)

    return Rows(
        in_groups(codes, GROUP),
        scales.contiguous(),
        None if mins is None else mins.contiguous(),
        None if subscales is None else in_groups(subscales, form.subscales).view(torch.int8),
        None if submins is None else in_groups(submins, 1).view(torch.int8),
    )


def _six_bit_pairs(blocks: Bytes) -> tuple[Bytes, Bytes]:
    """The first four scales and mins have a byte each, whose spare bits top up the other four."""
    scales, mins, low = (blocks.view(np.uint32)[..., index].copy() for index in (1, 2, 3))

    def eight(first: NDArray[np.uint32], nibbles: NDArray[np.integer]) -> Bytes:
        last = nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030
        return np.stack([first & 0x3F3F3F3F, last], axis=-1).view(np.uint8)

    return eight(scales, low), eight(mins, low >> 4)


def _six_bit_scales(blocks: Bytes) -> Bytes:
    """Two high bits for each group, and then four low ones. They are signed, plus 32."""
    high, low = blocks.view(np.uint16)[..., 1].copy(), blocks.view(np.uint32)[..., 1].copy()
    scales = [low >> 4 * group & 15 | (high >> 2 * group & 3) << 4 for group in range(8)]
    return np.stack([each.astype(np.uint8) for each in scales], axis=-1) - np.uint8(32)
