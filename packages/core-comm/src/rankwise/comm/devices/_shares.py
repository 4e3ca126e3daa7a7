"""Sharing a machine's GPUs out among workers, by Ray's rules."""

from collections.abc import Mapping

WHOLE = 10_000  # Ray counts in ten-thousandths too

# What a worker holds of each of its GPUs, by id.
GpuShares = dict[str, int]


def check_gpu_amount(amount: float) -> None:
    if 0 < amount * WHOLE < 1 or (amount > 1 and amount % 1):
        raise ValueError(
            f"a worker can have a whole number of GPUs, or from 0.0001 to 1, not {amount}"
        )


def share_out(free: Mapping[str, int], workers: int, amount: float) -> list[GpuShares] | None:
    """Each worker's holding, or None if they don't fit. Fractions fill one GPU before the next."""
    left, holdings = dict(free), []
    count, part = (int(amount), WHOLE) if amount >= 1 else (1, int(round(amount * WHOLE, 6)))
    for _ in range(workers):
        fitting = sorted((gpu for gpu in left if left[gpu] >= part), key=left.__getitem__)
        if len(fitting) < count:
            return None
        holdings.append(dict.fromkeys(fitting[:count], part))
        for gpu in holdings[-1]:
            left[gpu] -= part
    return holdings
