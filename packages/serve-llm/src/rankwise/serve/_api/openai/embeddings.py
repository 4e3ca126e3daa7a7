"""The request and the response of /v1/embeddings."""

import base64
import json
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import msgspec
from pydantic import StrictInt

from rankwise.serve._api.errors import ApiError
from rankwise.serve._api.fields import Many
from rankwise.serve._api.formatter import ResponseFormatter
from rankwise.serve._api.openai.schema import ModelRequest
from rankwise.serve._frontend.output_processor import Delta
from rankwise.serve._frontend.service import Service
from rankwise.serve._keywords import Lack
from rankwise.serve._pooling import PoolingParams


class EmbeddingsRequest(ModelRequest):
    lacking: ClassVar = {
        "messages": Lack(instead="input"),
        "stream": Lack("a stream of embeddings"),
        "embed_dtype": Lack("another type than float32", ("float32",)),
        "endianness": Lack("big-endian numbers", ("native", "little")),
        **dict.fromkeys(["input_type", "prompt_name"], Lack("a named prompt")),
    }

    input: str | Many[str] | Many[StrictInt] | Many[Many[StrictInt]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: StrictInt | None = None
    truncation_side: Literal["left", "right"] | None = None
    request_id: str | None = None
    cache_salt: str | None = None

    def inputs(self) -> list[Any]:
        if isinstance(self.input, str) or not self.input or isinstance(self.input[0], int):
            return [self.input]
        return list(self.input)


class EmbeddingsFormatter(ResponseFormatter):
    id_prefix = "embd-"

    def __init__(self, service: Service, model: str, request: EmbeddingsRequest) -> None:
        super().__init__(model)
        self._embedder, self._is_base64 = service.embedder(), request.encoding_format == "base64"
        self._params = PoolingParams(
            **request.model_dump(include=set(PoolingParams.__dataclass_fields__))
        )
        options = request.add_special_tokens is not False, request.truncation_side
        self.requests = [
            self._embedder.request(each, self._params, "input", *options, request.cache_salt)
            for each in request.inputs()
        ]
        self._items = [b""] * len(self.requests)

    def events(self, delta: Delta) -> bytes:
        raise NotImplementedError("embeddings are never streamed")

    def closing(self, error: ApiError | None) -> bytes:
        raise NotImplementedError("embeddings are never streamed")

    def keep(self, delta: Delta) -> None:
        assert delta.embedding is not None
        vector = self._embedder.vector(delta.embedding, self._params)
        value = base64.b64encode(vector.tobytes()).decode() if self._is_base64 else vector.tolist()
        item = {"object": "embedding", "index": delta.index, "embedding": value}
        self._items[delta.index] = msgspec.json.encode(item)

    def body(self) -> Iterator[bytes]:
        facts = self.facts
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], facts.prompt_tokens)
        about = {"id": facts.id, "object": "list", "created": facts.created, "model": facts.model}
        yield json.dumps(about | {"usage": usage})[:-1].encode() + b', "data": ['
        for index, item in enumerate(self._items):
            yield b"," + item if index else item
        yield b"]}"
