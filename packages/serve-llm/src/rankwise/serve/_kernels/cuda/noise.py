# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""NumPy's PCG64 on the GPU, so that a seed draws the same noise there as on the CPU.

The generator steps by s -> a * s + c, modulo 2**128. After n steps it has moved by
(1 + a + ... + a**(n - 1)) times its first step, so with a table of those sums each output takes one
multiplication, and all can be computed at once.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rankwise.serve._kernels.cuda.transfer import upload

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MODULUS = 2**128
_TILE = 512


class Noise:
    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._device = count, device
        sums = itertools.accumulate(
            range(count - 1), lambda sum_, _: (sum_ * _MULTIPLIER + 1) % _MODULUS, initial=1
        )
        self._sums = self._upload(sums)

    def _upload(self, numbers: Iterable[int]) -> Tensor:
        """Each as two words, the low one first."""
        joined = bytearray().join(number.to_bytes(16, "little") for number in numbers)
        return upload(np.frombuffer(joined, np.int64), self._device)

    def uniform(self, generators: Sequence[np.random.PCG64]) -> Tensor:
        """A row of float64 from each generator's next outputs, strictly between 0 and 1."""
        starts = []
        for generator in generators:
            state, increment = (generator.state["state"][name] for name in ("state", "inc"))
            starts += [state, (state * (_MULTIPLIER - 1) + increment) % _MODULUS]
        output = self._sums.new_empty((len(generators), self._count), dtype=torch.float64)
        _uniform[(len(generators), triton.cdiv(self._count, _TILE))](
            self._upload(starts), self._sums, output, COUNT=self._count, TILE=_TILE
        )
        return output


@triton.jit
def _uniform(starts, sums, output, COUNT: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * TILE + tl.arange(0, TILE)
    state_low, state_high = _words(starts + 4 * row)
    step_low, step_high = _words(starts + 4 * row + 2)
    sum_low, sum_high = _words(sums + 2 * tl.minimum(index, COUNT - 1))

    low = sum_low * step_low + state_low
    high = tl.umulhi(sum_low, step_low) + sum_low * step_high + sum_high * step_low
    high += state_high + (low < state_low).to(tl.uint64)

    folded = high ^ low
    turn = high >> 58
    bits = (folded >> turn) | ((folded << 1) << (turn ^ 63))  # no shift is by all 64 bits
    uniform = ((bits >> 12).to(tl.int64).to(tl.float64) + 0.5) * 2.220446049250313e-16  # 2**-52
    tl.store(output + row * COUNT + index, uniform, mask=index < COUNT)


@triton.jit
def _words(number):
    low = tl.load(number).to(tl.uint64, bitcast=True)
    high = tl.load(number + 1).to(tl.uint64, bitcast=True)
    return low, high
