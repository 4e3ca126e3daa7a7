"""Serving LoRA adapters that come from a trainer's memory."""

import itertools
from collections.abc import Collection, Mapping

from torch import Tensor

from rankwise.comm import SetupError
from rankwise.comm.runtime.resharding import AdapterMetadata
from rankwise.serve._frontend.adapters import Adapter
from rankwise.serve._frontend.service import Service
from rankwise.serve._models.loaders.adapter import fit_adapter
from rankwise.serve._models.loaders.adapter_config import AdapterConfig, parse_adapter_config
from rankwise.serve._weight_update.protocol import version_name


class PushedAdapters:
    """If the model is itself an adapter, one that has a name of the model replaces it."""

    def __init__(self, service: Service, model_names: Collection[str]) -> None:
        self._service, self._model_names = service, model_names
        self._numbers = itertools.count(1)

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
        return parse_adapter_config(adapter.config, name, f"the config of the adapter {name}")

    def load(self, adapter: AdapterMetadata, tensors: Mapping[str, Tensor]) -> str:
        """Keeps the tensors, and returns the version. If it fails, one of that name stays."""
        service, name = self._service, f"{adapter.name!r:.200}"
        weights = fit_adapter(tensors, self.check(adapter), service.weights.model, name)
        service.adapter_reader.check_rank(name, weights)
        loaded = Adapter(adapter.name, weights, next(self._numbers))
        service.set_adapter(None if adapter.name in self._model_names else adapter.name, loaded)
        return version_name(service.engine_client.stats.version, loaded.push)
