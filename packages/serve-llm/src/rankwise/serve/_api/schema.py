"""The requests that the server accepts. A field that isn't here is refused, never ignored."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from rankwise.serve._errors import RequestError
from rankwise.serve._params import SamplingParams

MAX_CHOICES_IN_ALL = 1024

# Clients send these at their neutral values as a matter of course.
_NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "presence_penalty": 0,
    "suffix": "",
}

_Tokens = Annotated[list[int], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class CompletionRequest(_Strict):
    model: str | None = None
    prompt: str | _Texts | _Tokens | Annotated[list[_Tokens], Field(fail_fast=True)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="A label of the client's own, with no effect.")

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    max_tokens: int | None = Field(16, description="null: until the context is full.")
    stop: str | _Texts | None = None
    stop_token_ids: _Tokens | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None

    best_of: int | None = None
    echo: bool | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    presence_penalty: float | None = None
    suffix: str | None = None

    def prompts(self) -> list[Any]:
        is_single = (
            isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        )
        prompts: list[Any] = [self.prompt] if is_single else list(self.prompt)
        if len(prompts) * (self.n or 1) > MAX_CHOICES_IN_ALL:
            raise RequestError(
                f"the number of prompts times n must be at most {MAX_CHOICES_IN_ALL}", "prompt"
            )
        return prompts

    def sampling_params(self) -> SamplingParams:
        for field, neutral in _NEUTRAL.items():
            if getattr(self, field) not in (None, neutral):
                raise RequestError(f"{field} is not supported; leave it out", field)
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs stream to be true", "stream_options")
        given = self.model_dump(include=set(SamplingParams.__dataclass_fields__), exclude_none=True)
        return SamplingParams(**{**given, "max_tokens": self.max_tokens})
