"""The names that a request's `model` may have, and the routes that list and change them."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field
from starlette.types import Receive, Scope, Send

from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._api.errors import UnknownModel, json_response
from rankwise.serve._api.fields import RequestModel
from rankwise.serve._api.json_body import post
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._errors import RequestError
from rankwise.serve._event_loop import until_disconnect
from rankwise.serve._frontend.adapters import Adapter
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import logger


class LoadAdapterRequest(RequestModel):
    no_effect: ClassVar = {"base_model_name", "is_3d_lora_weight"}

    lora_name: str = Field(min_length=1, max_length=1024)
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool | None = None


class UnloadAdapterRequest(RequestModel):
    no_effect: ClassVar = {"lora_int_id", "lora_path"}

    lora_name: str


class ServedModel(NamedTuple):
    name: str
    adapter: Adapter | None = None


class ServedModels:
    def __init__(self, service: Service, options: ApiOptions) -> None:
        self._service, self._options, self._created = service, options, int(time.time())
        self._adapters = service.named_adapters

    def find(self, name: str | None) -> ServedModel:
        if not name or name in self._options.names:
            return ServedModel(name or self._options.names[0])
        if (adapter := self._adapters.get(name)) is None:
            base = self._options.names[0]
            others = ", and /v1/models lists its adapters" if self._adapters else ""
            raise UnknownModel(
                f"the model {name!r:.200} is not served here; {base!r} is{others}",
                "model",
            )
        return ServedModel(name, adapter)

    def all(self) -> list[ServedModel]:
        adapted = [ServedModel(*each) for each in self._adapters.copy().items()]
        return [*map(ServedModel, self._options.names), *adapted]

    def card(self, model: ServedModel) -> dict[str, Any]:
        adapter = model.adapter
        return {
            "id": model.name,
            "object": "model",
            "created": adapter.created if adapter else self._created,
            "owned_by": "rankwise",
            "root": adapter.path if adapter else self._options.root,
            "parent": self._options.names[0] if adapter else None,
            "max_model_len": self._service.max_length,
        }

    def load(self, name: str, path: str, replaces: bool) -> None:
        """One at a time. If it fails, an adapter of that name stays."""
        if name in self._options.names:
            raise RequestError(f"lora_name {name!r:.200} is the base model's", "lora_name")
        if name in self._adapters and not replaces:
            raise RequestError(
                f"the adapter {name!r:.200} is already loaded; set load_inplace to replace it",
                "lora_name",
            )
        adapter = self._service.adapter_reader.read_for(path, "lora_path")
        self._service.set_adapter(name, adapter)
        logger.info("Loaded the adapter %.200r from %.200r", name, path)

    def unload(self, name: str) -> None:
        if self._service.set_adapter(name, None) is None:
            raise UnknownModel(f"no adapter {name!r:.200} is loaded", "lora_name")
        logger.info("Unloaded the adapter %.200r", name)


class _LoadResponse(Response):
    """Loads on a thread of its own, so that a download holds up no other request."""

    def __init__(self, loader: SerialExecutor, load: Callable[[], Response]) -> None:
        super().__init__()
        self._loader, self._load = loader, load

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def loaded() -> Response:
            return await asyncio.wrap_future(self._loader.submit(self._load))

        if response := await until_disconnect(loaded(), receive):
            await response(scope, receive, send)


def add_model_routes(app: FastAPI, models: ServedModels, options: ApiOptions) -> None:
    @app.get("/v1/models", name="models")
    async def every_model() -> Response:
        return json_response({"object": "list", "data": list(map(models.card, models.all()))})

    @app.get("/v1/models/{id:path}")
    async def one_model(id: str) -> Response:
        return json_response(models.card(models.find(id))) if id else await every_model()

    if not options.updates_adapters:
        return
    loader = SerialExecutor("rankwise-adapters")

    @post(app, "/v1/load_lora_adapter")
    def load_lora_adapter(request: LoadAdapterRequest) -> Response:
        def load() -> Response:
            models.load(request.lora_name, request.lora_path, bool(request.load_inplace))
            return _success(request.lora_name, "added")

        return _LoadResponse(loader, load)

    @post(app, "/v1/unload_lora_adapter")
    def unload_lora_adapter(request: UnloadAdapterRequest) -> Response:
        models.unload(request.lora_name)
        return _success(request.lora_name, "removed")


def _success(name: str, what: str) -> Response:
    """Scripts look for these words."""
    return PlainTextResponse(f"Success: LoRA adapter {name!r} {what} successfully.")
