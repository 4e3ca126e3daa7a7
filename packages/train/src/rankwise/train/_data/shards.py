"""Splits a trainer's `datasets` into one shard for each rank."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset


class DatasetShard(Subset[Any]):
    """Its type tells `prepare_data_loader` not to shard it again."""


def is_ray_dataset(dataset: object) -> bool:
    return hasattr(dataset, "streaming_split")


def check_datasets(datasets: Mapping[str, Any]) -> None:
    for name, dataset in datasets.items():
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        is_refused = isinstance(dataset, str | Mapping | IterableDataset)
        if is_refused or not (is_indexed or is_ray_dataset(dataset)):
            remedy = "; give the loader's dataset" if isinstance(dataset, DataLoader) else ""
            raise TypeError(
                f"datasets[{name!r}] must be a Ray Dataset, or have a length and indexed samples, "
                f"unlike a {type(dataset).__name__}{remedy}"
            )


def shards_by_rank(datasets: Mapping[str, Any], node_ids: list[str]) -> list[dict[str, Any]]:
    count = len(node_ids)
    shards: list[dict[str, Any]] = [{} for _ in node_ids]
    for name, dataset in datasets.items():
        if is_ray_dataset(dataset):
            parts = dataset.streaming_split(count, equal=True, locality_hints=node_ids)
        else:
            parts = [
                DatasetShard(dataset, range(rank, len(dataset), count)) for rank in range(count)
            ]
        for own, part in zip(shards, parts, strict=True):
            own[name] = part
    return shards
