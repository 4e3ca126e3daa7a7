"""Splits a trainer's `datasets` into one shard for each rank."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset, Subset

from rankwise.comm.runtime.workers import ray_runtime
from rankwise.train._errors import logger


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


class DataConfig:
    """Says which datasets are split across the ranks. Every rank gets the others whole."""

    def __init__(
        self,
        datasets_to_split: Literal["all"] | Collection[str] = "all",
        execution_options: Any = None,
        enable_shard_locality: bool = True,
    ) -> None:
        """`execution_options` are Ray Data's: one for all Ray Datasets, or a dict by name."""
        if datasets_to_split != "all" and not isinstance(datasets_to_split, list | tuple | set):
            raise TypeError(
                f'datasets_to_split must be "all" or a list of names, not {datasets_to_split!r}'
            )
        self._to_split = None if datasets_to_split == "all" else set(datasets_to_split)
        self._options, self._is_near = execution_options, enable_shard_locality

    def configure(
        self,
        datasets: Mapping[str, Any],
        world_size: int,
        worker_handles: None,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, Any]]:
        """Each rank's shards by name. It is called for each attempt, and may be overridden."""
        for name in sorted((self._to_split or set()) - datasets.keys()):
            logger.warning("datasets_to_split has %r, but the datasets are %s", name, [*datasets])
        nodes = worker_node_ids if self._is_near else None
        parts = {name: self._parts(name, d, world_size, nodes) for name, d in datasets.items()}
        return [{name: each[rank] for name, each in parts.items()} for rank in range(world_size)]

    def _parts(self, name: str, dataset: Any, count: int, nodes: list[str] | None) -> list[Any]:
        is_split = self._to_split is None or name in self._to_split
        if not is_ray_dataset(dataset):
            if not is_split:
                return [dataset] * count
            return [DatasetShard(dataset, range(r, len(dataset), count)) for r in range(count)]
        options = self._options.get(name) if isinstance(self._options, Mapping) else self._options
        if options is not None:
            dataset = dataset.copy(dataset, _deep_copy=True)  # the user's keeps its own options
            dataset.context.execution_options = copy.deepcopy(options)
        if is_split:
            return list(dataset.streaming_split(count, equal=True, locality_hints=nodes))
        return [dataset.iterator() for _ in range(count)]

    @staticmethod
    def default_ingest_options() -> Any:
        """A copy of Ray Data's current ExecutionOptions, to change and pass in."""
        return copy.deepcopy(ray_runtime.load().data.DataContext.get_current().execution_options)


def shards_by_rank(
    config: DataConfig, datasets: Mapping[str, Any], node_ids: list[str]
) -> list[dict[str, Any]]:
    shards = config.configure(dict(datasets), len(node_ids), None, node_ids)
    if len(shards) != len(node_ids):
        raise ValueError(
            f"{type(config).__name__}.configure must give one dict for each of the "
            f"{len(node_ids)} ranks, not {len(shards)}"
        )
    return shards
