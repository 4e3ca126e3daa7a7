"""The answers of /v1/completions."""

from collections.abc import Iterator

from rankwise.serve._api.format import LOWEST_LOGPROB, Format, join_logprobs
from rankwise.serve._api.schema import CompletionRequest, Json
from rankwise.serve._api.translate import output_form, sampling_params
from rankwise.serve._frontend.generation import Delta
from rankwise.serve._frontend.jobs import Request
from rankwise.serve._frontend.service import Service
from rankwise.serve._step import Logprobs

_DEFAULT_MAX_TOKENS = 16  # OpenAI's; null means until the context is full


class Completions(Format):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        self._tokenizer, self._request, self._given = service.tokenizer, request, request.prompts()
        self._offsets: dict[int, int] = {}  # by choice, once it has begun
        form, form_field = output_form(request)
        settled: Json = {"logprobs": request.logprobs, "structured_outputs": form}
        if "max_tokens" in request.model_fields_set:
            settled["max_tokens"] = request.max_tokens
        if request.echo:
            is_only_an_echo = request.max_tokens == 0 and request.logprobs is None
            settled["prompt_logprobs"] = 0 if is_only_an_echo else request.logprobs
        defaults = {**service.sampling_defaults, "max_tokens": _DEFAULT_MAX_TOKENS}
        params = sampling_params(request, defaults, **settled)
        adds_special = request.add_special_tokens is not False
        self.requests = [
            Request(service.tokens_of(prompt, adds_special), params, form_field=form_field)
            for prompt in self._given
        ]

    def pieces(self, delta: Delta) -> Iterator[Json]:
        text, scored = delta.text, list[tuple[int, Logprobs | None]]()
        if self._request.echo and delta.index not in self._offsets:
            index = delta.index // self.requests[0].params.n
            given, prompt = self._given[index], self.requests[index].prompt
            text = (given if isinstance(given, str) else self._tokenizer.decode(prompt)) + text
            scored += zip(prompt, [None, *(delta.prompt_logprobs or ())], strict=False)
        self._offsets.setdefault(delta.index, 0)
        if delta.token is not None:
            scored.append((delta.token, delta.logprobs))
        logprobs = None if self._request.logprobs is None else self._logprobs(delta.index, scored)
        if text or logprobs or delta.finish_reason:
            yield {
                "index": delta.index,
                "text": text,
                "logprobs": logprobs,
                "finish_reason": delta.finish_reason,
            }

    def _logprobs(self, choice: int, scored: list[tuple[int, Logprobs | None]]) -> Json:
        texts, offsets = [self._tokenizer.token_text(token) for token, _ in scored], []
        for text in texts:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [max(x[0][1], LOWEST_LOGPROB) if x else None for _, x in scored],
            "top_logprobs": [self._by_text(x) if x else None for _, x in scored],
            "text_offset": offsets,
        }

    def _by_text(self, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob, _ in sorted(logprobs, key=lambda entry: entry[2]):
            # Several tokens may have one text.
            top.setdefault(self._tokenizer.token_text(token), max(logprob, LOWEST_LOGPROB))
        return top

    def join(self, pieces: list[Json]) -> Json:
        text = "".join(piece["text"] for piece in pieces)
        return {**pieces[-1], "text": text, "logprobs": join_logprobs(pieces)}
