"""Serving LoRA adapters that come from a trainer's memory."""

import itertools
from collections.abc import Collection, Mapping

from torch import Tensor

from rankwise.comm import SetupError
from rankwise.comm.runtime.resharding import AdapterMetadata
from rankwise.serve._frontend.adapters import Adapter
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import logger
from rankwise.serve._models.loaders.adapter import fit_adapter
from rankwise.serve._models.loaders.adapter_config import AdapterConfig, parse_adapter_config
from rankwise.serve._weight_update.protocol import version_name

_MANY_NAMES = 32


class PushedAdapters:
    """If the model is itself an adapter, one that has a name of the model replaces it."""

    def __init__(self, service: Service, model_names: Collection[str]) -> None:
        self._service, self._model_names = service, model_names
        self._numbers = itertools.count(1)
        self._has_warned = False

    def check_merged(self) -> None:
        if self._service.own_adapter is not None:
            raise SetupError(
                "the served model is an adapter, which would apply on top of the merged one; to "
                f"replace it, push with adapter={next(iter(self._model_names))!r}"
            )

    def check(self, adapter: AdapterMetadata) -> AdapterConfig:
        name = f"{adapter.name!r:.200}"
        if adapter.name in self._model_names:
            if self._service.own_adapter is None:
                raise SetupError(f"{name} is the base model's name; give the adapter another")
        elif not self._service.adapter_reader.options.enable_lora:
            raise SetupError(f"the adapter {name} needs enable_lora (--enable-lora) at the start")
        if (stats := self._service.engine_client.stats).is_merged:
            raise SetupError(
                f"{version_name(stats.version)} has an adapter merged in, and the adapter {name} "
                "would apply on top of that; push the whole base model first, or go on pushing "
                "without adapter"
            )
        return parse_adapter_config(adapter.config, name, f"the config of the adapter {name}")

    def load(self, adapter: AdapterMetadata, tensors: Mapping[str, Tensor]) -> str:
        """Keeps the tensors, and returns the version. If it fails, one of that name stays."""
        service, name = self._service, f"{adapter.name!r:.200}"
        weights = fit_adapter(tensors, self.check(adapter), service.weights.model, name)
        service.adapter_reader.check_rank(name, weights)
        loaded = Adapter(adapter.name, weights, next(self._numbers))
        service.set_adapter(None if adapter.name in self._model_names else adapter.name, loaded)
        self._warn_of_many()
        return version_name(service.engine_client.stats.version, loaded.push)

    def _warn_of_many(self) -> None:
        count = sum(each.push > 0 for each in list(self._service.named_adapters.values()))
        if count > _MANY_NAMES and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%d pushed adapters are in memory, and each stays until its name is pushed "
                "again; push every step of a run under one name",
                count,
            )
