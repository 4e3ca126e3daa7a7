"""From a GGUF file's vocabulary to a tokenizer.json.

The file only names its rule for splitting text into words. transformers ignores that name, and so
gives other tokens than the model was trained on.
"""

from typing import Any, TypeVar

from rankwise.comm import SetupError
from rankwise.serve._models.loaders.gguf import GgufHeader

T = TypeVar("T")

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_QWEN2 = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
)
_ENDING = rf"(?i:{_CONTRACTIONS})?"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}|\p{{N}}{{1,3}}|"
    rf"{_SYMBOLS}[\r\n/]*|{_SPACES}"
)
# These take a word that is in the vocabulary whole, and start a text with BOS unless told not to.
_WHOLE_WORDS = {
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "falcon3"], (_LLAMA3,)),
    **dict.fromkeys(["tekken", "pixtral"], (_TEKKEN,)),
}
# By `tokenizer.ggml.pre`: the patterns that split a text, one after the other.
_PATTERNS = {
    **_WHOLE_WORDS,
    **dict.fromkeys(["gpt-2", "phi-2", "olmo", "mpt", "granite-docling"], (_GPT2,)),
    **dict.fromkeys(["smollm", "starcoder", "refact", "command-r"], (r"\p{N}", _GPT2)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen", "stablelm2"], (_QWEN2,)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], (_LLAMA3,)),
    "gpt-4o": (_GPT4O,),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", r"\p{N}"),
}
_COMPOSING = ("qwen2", "deepseek-r1-qwen", "olmo", "mpt")  # older files don't say so
# The converter names a splitter by its tokens for one text, and so mistakes these for others.
_MISNAMED = {
    ("granite", "refact"): "gpt-2",
    ("granitemoe", "refact"): "gpt-2",
    ("smollm3", "smaug-bpe"): "llama-bpe",
}
# Some of Gemma's files have these as plain pieces, which no text would ever be split into.
_TURN_MARKS = ("<start_of_turn>", "<end_of_turn>")
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


class GgufVocabulary:
    def __init__(self, header: GgufHeader) -> None:
        self._header = header
        self.tokens = self.by_token("tokens", str, [])
        self.types = self.by_token("token_type", int, [_NORMAL] * len(self.tokens))
        self.ids: dict[str, int] = {}
        for index, text in enumerate(self.tokens):
            if not text or text in self.ids:
                self.tokens[index] = text = f"[UNUSED_{index}]"
            self.ids[text] = index
        pairs = list(zip(self.tokens, self.types, strict=True))
        self.control = {text for text, kind in pairs if kind in (_UNKNOWN, _CONTROL)}
        self.control |= self.ids.keys() & _TURN_MARKS
        self.user_defined = {text for text, kind in pairs if kind == _USER_DEFINED}

    def by_token(self, name: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        key = f"tokenizer.ggml.{name}"
        values = list(self._header.get(key, list, default))
        is_misfit = name not in ("tokens", "merges") and len(values) != len(self.tokens)
        if is_misfit or not all(isinstance(value, kind) for value in values[:1]):
            raise self._header.invalid(f"has {key} of the wrong type or length")
        return values

    def special(self, kind: str) -> str | None:
        is_sentencepiece = self._header.metadata.get("tokenizer.ggml.model") == "llama"
        default = {"unknown": 0, "bos": 1, "eos": 2}.get(kind, -1) if is_sentencepiece else -1
        index = self._header.get(f"tokenizer.ggml.{kind}_token_id", int, default)
        return self.tokens[index] if 0 <= index < len(self.tokens) else None


def tokenizer_json(header: GgufHeader, vocabulary: GgufVocabulary) -> dict[str, Any]:
    model = header.get("tokenizer.ggml.model", str, "none")
    splitter = header.get("tokenizer.ggml.pre", str, "default")
    architecture = header.get("general.architecture", str, "")
    if model == "llama":
        parts = _sentencepiece(header, vocabulary)
    elif model == "gpt2" and splitter in _PATTERNS:
        parts = _byte_level(header, vocabulary, _MISNAMED.get((architecture, splitter), splitter))
    else:
        what = f"pre-tokenizer {splitter!r:.80}" if model == "gpt2" else f"tokenizer {model!r:.80}"
        raise SetupError(
            f"{header.path} has the {what}, which is not supported; give --tokenizer the hub name "
            "or folder of the model that it was made from"
        )
    adds_bos = model == "llama" or splitter in _WHOLE_WORDS
    return parts | {
        "version": "1.0",
        "added_tokens": _added_tokens(vocabulary, (architecture, model) == ("phi3", "llama")),
        "post_processor": _post_processor(header, vocabulary, adds_bos),
    }


def _added_tokens(vocabulary: GgufVocabulary, is_phi3: bool) -> list[dict[str, Any]]:
    """Phi-3's swallow the white space after them, which its files have no place to say."""
    return [
        {
            "id": vocabulary.ids[text],
            "content": text,
            "special": text in vocabulary.control,
            "rstrip": is_phi3 and text not in _PHI3_KEEPS_SPACE_AFTER,
            **dict.fromkeys(["single_word", "lstrip", "normalized"], False),
        }
        for text in sorted(
            vocabulary.control | vocabulary.user_defined, key=vocabulary.ids.__getitem__
        )
    ]


def _byte_level(header: GgufHeader, vocabulary: GgufVocabulary, splitter: str) -> dict[str, Any]:
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in _PATTERNS[splitter]
    ]
    steps = [*splits, _BYTE_LEVEL | {"use_regex": False}]
    composes = header.get("tokenizer.ggml.normalizer.nfc", bool, splitter in _COMPOSING)
    return {
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "vocab": vocabulary.ids,
            "merges": vocabulary.by_token("merges", str, []),
            "ignore_merges": splitter in _WHOLE_WORDS,
        },
    }


def _sentencepiece(header: GgufHeader, vocabulary: GgufVocabulary) -> dict[str, Any]:
    """It joins the neighbours that make the piece with the highest score, which BPE can do too."""
    ids, scores = vocabulary.ids, vocabulary.by_token("scores", float)
    pieces = [x for x, kind in zip(ids, vocabulary.types, strict=True) if kind == _NORMAL]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[ids[piece]])
        for cut in range(1, min(len(piece), 256))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    encoding: list[dict[str, Any]] = [_replace(" ", _SPACE)]
    decoding: list[dict[str, Any]] = [_replace(_SPACE, " "), {"type": "ByteFallback"}]
    decoding.append({"type": "Fuse"})
    if header.get("tokenizer.ggml.add_space_prefix", bool, True):
        encoding.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": encoding},
        "decoder": {"type": "Sequence", "decoders": decoding},
        "model": {
            "type": "BPE",
            "vocab": ids,
            "merges": merges,
            "unk_token": vocabulary.special("unknown"),
            "fuse_unk": True,
            "byte_fallback": True,
        },
    }


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _post_processor(
    header: GgufHeader, vocabulary: GgufVocabulary, adds_bos: bool
) -> dict[str, Any]:
    def added(kind: str, default: bool) -> list[str]:
        text = vocabulary.special(kind)
        return (
            [text] if text and header.get(f"tokenizer.ggml.add_{kind}_token", bool, default) else []
        )

    before, after = added("bos", adds_bos), added("eos", False)

    def around(name: str) -> list[dict[str, Any]]:
        start, end = (
            [{"SpecialToken": {"id": x, "type_id": 0}} for x in s] for s in (before, after)
        )
        return [*start, {"Sequence": {"id": name, "type_id": 0}}, *end]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {
            x: {"id": x, "ids": [vocabulary.ids[x]], "tokens": [x]} for x in before + after
        },
    }
