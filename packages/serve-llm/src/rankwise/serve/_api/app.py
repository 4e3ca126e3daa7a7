"""The routes."""

import functools
from collections.abc import Callable
from importlib.metadata import version

import prometheus_client
from fastapi import FastAPI, Response
from starlette.routing import Route

from rankwise.comm.runtime.resharding import PATH as PUSH_PATH
from rankwise.serve._api.anthropic.messages import MessagesFormatter
from rankwise.serve._api.anthropic.schema import CountTokensRequest, MessagesRequest
from rankwise.serve._api.errors import ANTHROPIC_PATH, error_response, handle_errors, json_response
from rankwise.serve._api.formatter import ResponseFormatter
from rankwise.serve._api.grammar_checker import GrammarChecker
from rankwise.serve._api.json_body import post
from rankwise.serve._api.metrics import Metrics
from rankwise.serve._api.middleware import AuthAndLimits
from rankwise.serve._api.models import ServedModels, add_model_routes
from rankwise.serve._api.openai import schema
from rankwise.serve._api.openai.chat import ChatFormatter
from rankwise.serve._api.openai.chat_input import chat_prompt
from rankwise.serve._api.openai.completions import CompletionFormatter
from rankwise.serve._api.openai.embeddings import EmbeddingsFormatter, EmbeddingsRequest
from rankwise.serve._api.openai.inputs import chat_text
from rankwise.serve._api.openai.responses import ResponsesFormatter
from rankwise.serve._api.openai.responses_schema import ResponsesRequest
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._api.request_log import RequestLog, UnknownFieldLog
from rankwise.serve._api.response import GenerationResponse, ServerState
from rankwise.serve._api.thread_pools import ThreadPools
from rankwise.serve._api.throughput_log import ThroughputLog
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.pushed_adapters import PushedAdapters
from rankwise.serve._frontend.service import Service
from rankwise.serve._weight_update.endpoint import WeightUpdateEndpoint

MAX_CHOICES_IN_ALL = 1024
MAX_EMBEDDINGS = 2048  # OpenAI's
MAX_DETOKENIZED = 2**18  # or the context, if that is longer; decoding holds the GIL


def make_app(service: Service, options: ApiOptions, max_requests: int) -> FastAPI:
    app = FastAPI(
        title="Rankwise",
        version=version("rankwise-serve"),
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"description": "An error in the format of the route's API."}},
    )
    metrics = Metrics(service.engine_client, options.names[0])
    app.add_middleware(
        AuthAndLimits,
        api_keys=options.api_keys,
        weights_key=options.weights_key,
        max_requests=max_requests,
    )
    app.add_middleware(
        RequestLog, options.logs_requests, options.unlogged_paths, metrics.count_request
    )
    app.state.pools = pools = ThreadPools()
    app.state.is_strict, app.state.unknown_fields = options.strict_requests, UnknownFieldLog()
    handle_errors(app)
    throughput = ThroughputLog(metrics, service.engine_client) if options.logs_stats else None
    most, takes_pushes = options.max_queued_seqs, options.weights_key is not None
    state = ServerState(service, metrics, throughput, pools, GrammarChecker(), most, takes_pushes)
    models = ServedModels(service, options)
    _add_generation_routes(app, state, options, models)
    _add_token_routes(app, service, options, models)
    add_model_routes(app, models, options)
    _add_status_routes(app, service, metrics)
    if takes_pushes:
        adapters = PushedAdapters(service, options.names)
        silence = service.adapter_reader.options.worker_timeout
        endpoint = WeightUpdateEndpoint(service.engine_client, service.weights, adapters, silence)
        app.routes.append(Route(PUSH_PATH, endpoint, methods=["POST"]))
    return app


def _add_generation_routes(
    app: FastAPI, state: ServerState, options: ApiOptions, models: ServedModels
) -> None:
    def respond(
        formatter: Callable[..., ResponseFormatter],
        request: schema.SamplingFields,
        choices: int = 1,
    ) -> Response:
        name, adapter = models.find(request.model)
        state.service.check_generates()
        state.check_size(choices, MAX_CHOICES_IN_ALL, "n times the number of prompts", "n")
        make = functools.partial(formatter, state.service, options, name, request)
        return GenerationResponse(
            state, make, choices, bool(request.stream), request.request_id, adapter
        )

    @post(app, "/v1/chat/completions")
    def chat(request: schema.ChatRequest) -> Response:
        return respond(ChatFormatter, request, max(request.n or 1, 1))

    @post(app, "/v1/completions")
    def completions(request: schema.CompletionRequest) -> Response:
        choices = len(request.prompts()) * max(request.n or 1, 1)
        return respond(CompletionFormatter, request, choices)

    @post(app, "/v1/responses")
    def responses(request: ResponsesRequest) -> Response:
        return respond(ResponsesFormatter, request)

    @post(app, ANTHROPIC_PATH)
    def messages(request: MessagesRequest) -> Response:
        return respond(MessagesFormatter, request)

    @post(app, "/v1/embeddings")
    def embeddings(request: EmbeddingsRequest) -> Response:
        (name, adapter), count = models.find(request.model), len(request.inputs())
        state.check_size(count, MAX_EMBEDDINGS, "the number of inputs", "input")
        make = functools.partial(EmbeddingsFormatter, state.service, name, request)
        return GenerationResponse(state, make, count, False, request.request_id, adapter)


def _add_status_routes(app: FastAPI, service: Service, metrics: Metrics) -> None:
    @app.get("/health")
    async def health() -> Response:
        if service.engine_client.failure is not None:
            return error_response(503, "the engine has stopped")
        if service.engine_client.is_restarting:
            return error_response(503, "the workers are restarting")
        if loss := service.engine_client.stats.loss:
            return error_response(503, loss)
        return Response()

    @app.get("/version")
    async def release() -> Response:
        return json_response({"version": app.version})

    @app.get("/metrics")
    async def measures() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")


def _add_token_routes(
    app: FastAPI, service: Service, options: ApiOptions, models: ServedModels
) -> None:
    @post(app, f"{ANTHROPIC_PATH}/count_tokens")
    def count_tokens(request: CountTokensRequest) -> Response:
        models.find(request.model)
        text, _ = chat_prompt(service, options, request.as_chat(False))
        tokens = service.tokens_of(text, bool(request.add_special_tokens), "messages", False)
        return json_response({"input_tokens": len(tokens)})

    @post(app, "/tokenize")
    def tokenize(request: schema.TokenizeRequest) -> Response:
        models.find(request.model)
        special = request.add_special_tokens
        if request.messages is not None and request.prompt is None:
            text, _ = chat_text(service, options, request.messages, request)
            tokens = service.tokens_of(text, bool(special), "messages", must_fit=False)
        elif request.prompt is not None and request.messages is None:
            given = request.model_dump(include={*schema.ChatFields.model_fields}, exclude_none=True)
            if field := next(iter(given), None):
                raise RequestError(f"{field} goes with messages, not with prompt", field)
            tokens = service.tokens_of(request.prompt, special is not False, must_fit=False)
        else:
            raise RequestError("give either prompt or messages", "prompt")
        answer = {"count": len(tokens), "max_model_len": service.max_length, "tokens": tokens}
        if request.return_token_strs:
            answer["token_strs"] = service.tokenizer.pieces(tokens)
        return json_response(answer)

    @post(app, "/detokenize")
    def detokenize(request: schema.DetokenizeRequest) -> Response:
        models.find(request.model)
        if len(request.tokens) > (most := max(MAX_DETOKENIZED, service.max_length)):
            raise RequestError(f"tokens must be at most {most}; decode them in parts", "tokens")
        service.inputs.check_tokens(request.tokens, "tokens")
        return json_response({"prompt": service.tokenizer.decode(request.tokens)})
