"""The routes."""

import asyncio
import time
from importlib.metadata import version

from fastapi import FastAPI, Response

from rankwise.serve._api.completions import Completion
from rankwise.serve._api.errors import error_response, handle_errors, json_response
from rankwise.serve._api.gate import Gate
from rankwise.serve._api.schema import CompletionRequest
from rankwise.serve._engine.service import Service


def make_app(service: Service, root: str, name: str, api_key: str | None) -> FastAPI:
    """`root` is the model as it was loaded, and `name` what clients call it."""
    app = FastAPI(
        title="Rankwise", version=version("rankwise-serve"), docs_url=None, redoc_url=None
    )
    app.add_middleware(Gate, api_key=api_key)
    handle_errors(app)
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "rankwise",
        "root": root,
        "max_model_len": service.max_length,
    }

    @app.get("/health")
    async def health() -> Response:
        failure = service.engine.failure
        return Response() if failure is None else error_response(503, "the engine has stopped")

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        if request.model not in (None, name):
            message = f"the model {request.model!r:.200} is not served here; {name!r} is"
            return error_response(404, message, "model")
        params, given = request.sampling_params(), request.prompts()
        prompts = await asyncio.to_thread(lambda: [service.tokens_of(prompt) for prompt in given])
        streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        return Completion(service, name, prompts, params, bool(request.stream), streams_usage)

    return app
