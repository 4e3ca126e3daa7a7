"""The prompts of a benchmark. `tokenizer` is one of transformers'."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from rankwise.comm import SetupError
from rankwise.serve._cli.benchmark.arguments import range_ratios
from rankwise.serve._cli.benchmark.options import BenchOptions
from rankwise.serve._errors import reason_of
from rankwise.serve._vllm_flags.values import object_of

_FITTING_ROUNDS = 10
# The ShareGPT turns that published figures use, in tokens.
_SHORTEST_TURN, _LONGEST_PROMPT, _LONGEST_PAIR = 4, 1024, 2048


@dataclass(frozen=True)
class BenchPrompt:
    text: str
    max_tokens: int


class _Turn(msgspec.Struct):
    value: str


class _SharedChat(msgspec.Struct):
    conversations: list[_Turn] = []


class _CustomLine(msgspec.Struct):
    prompt: str
    output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


def make_prompts(options: BenchOptions, tokenizer: Any) -> list[BenchPrompt]:
    generator = random.Random(options.seed)
    if options.dataset_path is None:
        return _random_prompts(options, tokenizer, generator)
    path, is_custom = Path(options.dataset_path).expanduser(), options.dataset_name == "custom"
    try:
        text = path.read_text("utf-8-sig")
        rows: list[Any] = (
            _custom_lines(text) if is_custom else msgspec.json.decode(text, type=list[_SharedChat])
        )
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        shape = 'a {"prompt": ...} on each line' if is_custom else "a JSON list of conversations"
        raise SetupError(
            f"cannot read {path} ({reason_of(error)}); it must be UTF-8, with {shape}"
        ) from None
    if not options.disable_shuffle:
        generator.shuffle(rows)
    usable = (_custom_prompts if is_custom else _sharegpt_prompts)(rows, options, tokenizer)
    if not (prompts := list(itertools.islice(usable, options.num_prompts))):
        raise SetupError(f"{path} has no usable prompts; check --dataset-name and --dataset-path")
    count = len(prompts) if options.no_oversample else options.num_prompts
    return list(itertools.islice(itertools.cycle(prompts), count))


def count_tokens(tokenizer: Any, text: str) -> int:
    return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _random_prompts(
    options: BenchOptions, tokenizer: Any, generator: random.Random
) -> list[BenchPrompt]:
    input_ratio, output_ratio = range_ratios(options.random_range_ratio)
    # The server adds these, and they count towards the length.
    input_len = options.input_len or options.random_input_len
    input_len -= tokenizer.num_special_tokens_to_add()
    output_len = options.output_len or options.random_output_len
    words = _whole_tokens(tokenizer)
    prefix = generator.choices(words, k=options.random_prefix_len)

    def around(mean: int, ratio: float) -> int:
        ends = math.floor(mean * (1 - ratio)), math.ceil(mean * (1 + ratio))
        return generator.randint(*(max(1, end) for end in ends))

    def text_of(length: int) -> str:
        """Text is tokenized otherwise than it was drawn, so it is cut or extended until it fits."""
        tokens = prefix
        for _ in range(_FITTING_ROUNDS):
            tokens = tokens[:length] + generator.choices(words, k=max(0, length - len(tokens)))
            text: str = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
            if len(tokens) == length:
                break
        return text

    return [
        BenchPrompt(
            text_of(len(prefix) + around(input_len, input_ratio)), around(output_len, output_ratio)
        )
        for _ in range(options.num_prompts)
    ]


def _whole_tokens(tokenizer: Any) -> list[int]:
    """Neither special tokens nor parts of a character, which don't survive being sent as text."""
    tokens = sorted({*tokenizer.get_vocab().values()} - {*tokenizer.added_tokens_decoder})
    texts = tokenizer.batch_decode([[token] for token in tokens])
    return [
        token
        for token, text in zip(tokens, texts, strict=True)
        if text and text.isprintable() and "\ufffd" not in text
    ]


def _sharegpt_prompts(
    chats: Iterable[_SharedChat], options: BenchOptions, tokenizer: Any
) -> Iterator[BenchPrompt]:
    fixed = options.output_len or options.sharegpt_output_len
    for question, answer, *_ in (c.conversations for c in chats if len(c.conversations) > 1):
        asked = count_tokens(tokenizer, question.value)
        answered = fixed or count_tokens(tokenizer, answer.value)
        fits = _SHORTEST_TURN <= asked <= _LONGEST_PROMPT and asked + answered <= _LONGEST_PAIR
        if fits and (fixed or answered >= _SHORTEST_TURN):
            yield BenchPrompt(question.value, answered)


def _custom_lines(text: str) -> list[_CustomLine]:
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                lines.append(msgspec.json.decode(line, type=_CustomLine))
        except msgspec.DecodeError as error:
            raise ValueError(f"line {number}: {error}") from None
    return lines


def _custom_prompts(
    lines: Iterable[_CustomLine], options: BenchOptions, tokenizer: Any
) -> Iterator[BenchPrompt]:
    fixed = options.output_len or options.custom_output_len
    settings = object_of("chat-template-kwargs", options.chat_template_kwargs)
    is_bare = options.chats or options.skip_chat_template
    for line in lines:
        if (length := line.output_tokens if fixed == -1 else fixed) is None:
            raise SetupError("--custom-output-len -1 needs output_tokens on every line")
        text = line.prompt if is_bare else _as_chat(line.prompt, tokenizer, settings)
        yield BenchPrompt(text, length)


def _as_chat(text: str, tokenizer: Any, settings: dict[str, Any]) -> str:
    settings = {"add_generation_prompt": True, **settings, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template([{"role": "user", "content": text}], **settings))
    except Exception as error:
        raise SetupError(
            f"the chat template can't be applied ({reason_of(error)}); add --skip-chat-template"
        ) from None
