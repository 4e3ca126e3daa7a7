"""What happens to a keyword or a request field that vLLM or OpenAI has, and Rankwise doesn't."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

from rankwise.serve._errors import RequestError

P = ParamSpec("P")
T = TypeVar("T")


class Lack(NamedTuple):
    """A missing feature. Asking for it is refused, as ignoring that could change the answer."""

    feature: str = ""
    neutral: tuple[object, ...] = ()  # the values that don't ask for it, beside the empty ones
    is_asked_by_empty: bool = False
    instead: str | None = None  # the name that does the same here

    def refuses(self, value: object) -> bool:
        empty: tuple[object, ...] = () if self.is_asked_by_empty else (False, "", [], {})
        harmless = (None, *empty, *self.neutral)
        return not any(isinstance(value, type(each)) and value == each for each in harmless)

    def message(self, name: str) -> str:
        if self.instead is not None:
            return f"{name} is not taken here; use {self.instead}"
        return f"{name} asks for {self.feature}, which Rankwise lacks; leave it out"


class KeywordError(RequestError, TypeError):
    """Programs that try a keyword catch TypeError."""


def vllm_keywords(
    no_effect: Collection[str], lacking: Mapping[str, Lack]
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Drops the keywords that can't change the answer, and refuses other unknown ones by name."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        own = inspect.signature(function).parameters.keys() - {"self"}
        title = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> T:
            for name in sorted(keywords.keys() - own):
                value = keywords.pop(name)
                if name in lacking and lacking[name].refuses(value):
                    raise KeywordError(lacking[name].message(name), name)
                if name not in lacking and name not in no_effect:
                    close = difflib.get_close_matches(name, own, 1, 0.8)
                    hint = (
                        f"did you mean {close[0]}?" if close else f"it has {', '.join(sorted(own))}"
                    )
                    raise KeywordError(f"{title} has no keyword {name!r}; {hint}", name)
            return function(*arguments, **keywords)

        return checked

    return decorate
