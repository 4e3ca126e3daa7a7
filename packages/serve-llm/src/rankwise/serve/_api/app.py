"""The routes."""

import functools
import time
from collections.abc import Callable
from importlib.metadata import version

import prometheus_client
from fastapi import FastAPI, Response
from starlette.routing import Route

from rankwise.comm.runtime.resharding import PATH as PUSH_PATH
from rankwise.serve._api.errors import UnknownModel, error_response, handle_errors, json_response
from rankwise.serve._api.grammar_checker import GrammarChecker
from rankwise.serve._api.json_body import JsonRoute
from rankwise.serve._api.metrics import Metrics
from rankwise.serve._api.middleware import AuthAndLimits
from rankwise.serve._api.openai import schema
from rankwise.serve._api.openai.chat import ChatFormatter
from rankwise.serve._api.openai.completions import CompletionFormatter
from rankwise.serve._api.openai.inputs import chat_prompt
from rankwise.serve._api.openai.response import OpenAIResponse, ServerState
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._api.thread_pools import ThreadPools
from rankwise.serve._api.tool_parsers import PARSERS
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.service import Service
from rankwise.serve._weight_update.endpoint import WeightUpdateEndpoint

MAX_DETOKENIZED = 2**18  # or the context, if that is longer; decoding holds the GIL


def _name_in(request: schema.ModelRequest, options: ApiOptions) -> str:
    if request.model not in (None, *options.names):
        raise UnknownModel(
            f"the model {request.model!r:.200} is not served here; {options.names[0]!r} is", "model"
        )
    return request.model or options.names[0]


def make_app(service: Service, options: ApiOptions, max_requests: int) -> FastAPI:
    app = FastAPI(
        title="Rankwise",
        version=version("rankwise-serve"),
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"description": "An error in OpenAI's format."}},
    )
    app.add_middleware(
        AuthAndLimits,
        api_keys=options.api_keys,
        weights_key=options.weights_key,
        max_requests=max_requests,
    )
    app.state.pools = pools = ThreadPools()
    handle_errors(app)
    metrics = Metrics(service.engine_client, options.names[0])
    _add_status_routes(app, service, options, metrics)
    _add_token_routes(app, service, options)
    if options.weights_key is not None:
        endpoint = WeightUpdateEndpoint(service.engine_client, service.weights)
        app.routes.append(Route(PUSH_PATH, endpoint, methods=["POST"]))
    most, takes_pushes = options.max_queued_seqs, options.weights_key is not None
    state = ServerState(service, metrics, pools, GrammarChecker(), most, takes_pushes)
    parser = PARSERS.get(options.tool_call_parser or "")

    @_post(app, "/v1/completions")
    def completions(request: schema.CompletionRequest) -> Response:
        name, prompts = _name_in(request, options), len(request.prompts())
        return OpenAIResponse(
            state, name, request, prompts, lambda: CompletionFormatter(service, request)
        )

    @_post(app, "/v1/chat/completions")
    def chat(request: schema.ChatRequest) -> Response:
        name = _name_in(request, options)
        return OpenAIResponse(
            state, name, request, 1, lambda: ChatFormatter(service, request, parser)
        )

    return app


def _post(app: FastAPI, path: str) -> Callable[[Callable[..., Response]], None]:
    """Adds a route whose handler runs on a thread, so that a long text stalls no stream."""
    return functools.partial(
        app.router.add_api_route, path, methods=["POST"], route_class_override=JsonRoute
    )


def _add_status_routes(
    app: FastAPI, service: Service, options: ApiOptions, metrics: Metrics
) -> None:
    model = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "rankwise",
        "root": options.root,
        "max_model_len": service.max_length,
    }

    @app.get("/health")
    async def health() -> Response:
        if service.engine_client.failure is not None:
            return error_response(503, "the engine has stopped")
        if service.engine_client.is_restarting:
            return error_response(503, "the workers are restarting")
        return Response()

    @app.get("/version")
    async def release() -> Response:
        return json_response({"version": app.version})

    @app.get("/metrics")
    async def measures() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/v1/models")
    async def models() -> Response:
        data = [{"id": name, **model} for name in options.names]
        return json_response({"object": "list", "data": data})


def _add_token_routes(app: FastAPI, service: Service, options: ApiOptions) -> None:
    @_post(app, "/tokenize")
    def tokenize(request: schema.TokenizeRequest) -> Response:
        _name_in(request, options)
        special = request.add_special_tokens
        if request.messages is not None and request.prompt is None:
            tokens = chat_prompt(service, request.messages, request, bool(special), must_fit=False)
        elif request.prompt is not None and request.messages is None:
            given = request.model_dump(include={*schema.ChatFields.model_fields}, exclude_none=True)
            if field := next(iter(given), None):
                raise RequestError(f"{field} goes with messages, not with prompt", field)
            tokens = service.tokens_of(request.prompt, special is not False, must_fit=False)
        else:
            raise RequestError("give either prompt or messages", "prompt")
        return json_response(
            {"count": len(tokens), "max_model_len": service.max_length, "tokens": tokens}
        )

    @_post(app, "/detokenize")
    def detokenize(request: schema.DetokenizeRequest) -> Response:
        _name_in(request, options)
        if len(request.tokens) > (most := max(MAX_DETOKENIZED, service.max_length)):
            raise RequestError(f"tokens must be at most {most}; decode them in parts", "tokens")
        service.inputs.check_tokens(request.tokens, "tokens")
        return json_response({"prompt": service.tokenizer.decode(request.tokens)})
