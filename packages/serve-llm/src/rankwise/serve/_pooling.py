"""What `LLM.embed` takes and gives."""

from dataclasses import dataclass

from rankwise.serve._errors import RequestError


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """What is left out is as the model's files say."""

    dimensions: int | None = None  # the first so many are kept, and then normalised
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name for `normalize`
    truncate_prompt_tokens: int | None = None  # -1: as many as the model takes

    def __post_init__(self) -> None:
        if not (self.dimensions is None or (type(self.dimensions) is int and self.dimensions > 0)):
            raise RequestError("dimensions must be a whole number above 0", "dimensions")
        count, field = self.truncate_prompt_tokens, "truncate_prompt_tokens"
        if not (count is None or (type(count) is int and (count > 0 or count == -1))):
            raise RequestError(f"{field} must be a whole number above 0, or -1", field)
        if {self.normalize, self.use_activation} >= {True, False}:
            raise RequestError("normalize and use_activation differ; give only one", "normalize")


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
