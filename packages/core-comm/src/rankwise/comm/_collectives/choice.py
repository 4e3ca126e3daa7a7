"""Which backend serves a group of ranks."""

from collections.abc import Sequence

from rankwise.comm._errors import name_ranks

BACKENDS = ("auto", "host", "shm", "tcp", "gloo", "hierarchical", "nccl")

# Each rank's GPU, as `Gpu.global_id` names it, or None.
GpuIds = Sequence[str | None]


def choose_backend(asked: str, ranks_per_node: list[int], gpu_ids: GpuIds) -> str:
    if asked == "shm" and len(ranks_per_node) > 1:
        raise ValueError(
            f"the shm backend needs all ranks on one host, but they are on {len(ranks_per_node)}; "
            "use backend='auto'"
        )
    if asked not in ("auto", "host"):
        return asked
    if asked == "auto" and suits_nccl(gpu_ids):
        return "nccl"
    if len(ranks_per_node) == 1:
        return "shm"
    return "hierarchical" if max(ranks_per_node) > 1 else "tcp"


def suits_nccl(gpu_ids: GpuIds) -> bool:
    return None not in gpu_ids and len(set(gpu_ids)) == len(gpu_ids) > 1


def check_nccl(gpu_ids: GpuIds, may_share: bool) -> None:
    if None in gpu_ids:
        bare = name_ranks(rank for rank, gpu_id in enumerate(gpu_ids) if gpu_id is None)
        raise ValueError(
            f"the nccl backend needs an NVIDIA GPU and a CUDA build of torch on every rank, and "
            f"found none on {bare}; run `rankwise doctor` there, or use backend='auto'"
        )
    if not may_share and (shared := sharing(gpu_ids)):
        raise ValueError(
            f"{shared}, which NCCL refuses; give each rank its own, with torch.cuda.set_device() "
            "before this call, or go through host memory with backend='auto'"
        )


def sharing(gpu_ids: GpuIds) -> str | None:
    """Names ranks that share a GPU, if any do."""
    holders: dict[str | None, int] = {}
    for rank, gpu_id in enumerate(gpu_ids):
        if gpu_id is not None and (first := holders.setdefault(gpu_id, rank)) != rank:
            return f"ranks {first} and {rank} share the GPU at {gpu_id}"
    return None
