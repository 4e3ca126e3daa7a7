"""What Responses and Messages share: one answer as a list of blocks that open, grow and close."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rankwise.serve._api.answer_parser import AnswerForm, AnswerParser, AnswerPart
from rankwise.serve._api.fields import Json
from rankwise.serve._api.formatter import ResponseFormatter
from rankwise.serve._api.json_encoding import to_json
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta


@dataclass
class AnswerBlock:
    index: int
    first: AnswerPart  # which gives its kind
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlocksFormatter(ResponseFormatter):
    def __init__(self, model: str, request: TokenizedRequest, form: AnswerForm) -> None:
        super().__init__(model)
        self.requests, self.parser = [request], AnswerParser(form)
        self.blocks: list[AnswerBlock] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None

    @abstractmethod
    def opened(self, block: AnswerBlock) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: AnswerBlock, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: AnswerBlock) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (x["type"].encode(), to_json(x)) for x in events
        )

    def events(self, delta: Delta) -> bytes:
        return self.encode(self._advance(delta))

    def keep(self, delta: Delta) -> None:
        for _ in self._advance(delta):
            pass

    def body(self) -> Iterator[bytes]:
        yield to_json(self.whole())

    def _advance(self, delta: Delta) -> Iterator[Json]:
        blocks = self.blocks
        for part in self.parser.push(delta):
            if (
                not blocks
                or part.kind == "call"
                or part.kind not in ("arguments", blocks[-1].first.kind)
            ):
                yield from self._begin(part)
            blocks[-1].texts.append(part.text)
            yield self.grew(blocks[-1], part.text)
        if delta.finish_reason:
            if not blocks:  # clients read the first block without looking
                yield from self._begin(AnswerPart("text", ""))
            self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
            yield from self.closed(blocks[-1])

    def _begin(self, part: AnswerPart) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(AnswerBlock(len(self.blocks), part))
        yield from self.opened(self.blocks[-1])
