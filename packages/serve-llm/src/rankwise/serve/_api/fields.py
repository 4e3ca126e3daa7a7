"""What becomes of a request's fields that its model doesn't declare.

One that can't change the answer is dropped. One that would is refused by name. One that is in
neither table is unknown: it is dropped and reported, or refused under `--strict-requests`.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from rankwise.serve._keywords import Lack

T = TypeVar("T")

# Reporting every bad item of a long list would take far longer than reading it.
Many = Annotated[list[T], Field(fail_fast=True)]
Json = dict[str, Any]
FieldsByType = Mapping[str | None, tuple[str, ...]]

REFUSED = "refused"  # the type of pydantic error that is raised here
_MOST_REPORTED = 16  # for one request


@dataclass
class UnknownFields:
    """The context of one request's validation."""

    are_refused: bool = False
    names: set[str] = field(default_factory=set)


class RequestModel(BaseModel):
    no_effect: ClassVar[Collection[str]] = ()
    lacking: ClassVar[Mapping[str, Lack]] = {}
    # For an object with several values of `type`: the fields that each needs.
    types: ClassVar[FieldsByType] = {}

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, dict):
            if cls.types:
                cls._check_type(given)
            if others := given.keys() - _names(cls):
                cls._check_others(given, others, info.context or UnknownFields())
        return given

    @classmethod
    def _check_type(cls, given: Json) -> None:
        kind = given.get("type")
        if not isinstance(kind, str | None) or kind not in cls.types:
            kinds = " or ".join(filter(None, cls.types))
            raise _refusal("type", f"is {kind!r:.80}, but Rankwise takes only {kinds}")
        for name in cls.types[kind]:
            if given.get(name) is None:
                raise _refusal(name, "is missing")

    @classmethod
    def _check_others(cls, given: Json, others: set[str], unknown: UnknownFields) -> None:
        for name, value in given.items():
            if name not in others or name in cls.no_effect:
                continue
            if (lack := cls.lacking.get(name)) is not None:
                if lack.refuses(value):
                    raise _refusal(name, lack.message("").lstrip())
            elif value not in (None, []):  # clients send those, and echo responses back
                if unknown.are_refused:
                    raise _refusal(name, "is unknown, and --strict-requests is on; leave it out")
                if len(unknown.names) < _MOST_REPORTED:
                    unknown.names.add(name[:80])


@functools.cache
def _names(model: type[BaseModel]) -> set[str]:
    return {field.alias or name for name, field in model.model_fields.items()}


def _refusal(name: str, problem: str) -> PydanticCustomError:
    return PydanticCustomError(
        REFUSED, "refused", {"name": ascii(name[:80])[1:-1], "problem": problem}
    )
