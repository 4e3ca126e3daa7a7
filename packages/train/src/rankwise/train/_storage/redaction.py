"""Keeps passwords and tokens out of what a run's folder says of its config."""

import hashlib
import re

HIDDEN = "<hidden>"

_WORDS = r"secrets?|passwords?|passwd|passphrase|pwd|credentials?|creds|authorization|cookies?"
_KEYS = r"(api|access|account|app|auth|encryption|license|private|signing|ssh|wandb)_?keys?"
_SECRET_NAME = re.compile(rf"(^|_)({_WORDS}|{_KEYS})(_|$)|(token|(^|_)(auth|pass))$")
_TOKENIZERS_OWN = re.compile(r"(^|_)(bos|cls|eos|mask|pad|sep|unk|max|per)_token$")

_URL_LOGIN = re.compile(r"(?<=://)[^\s/]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)\S+")
_ASSIGNED = re.compile(
    rf"(?:(?:{_WORDS}|{_KEYS}|token)['\"]?\s*[=:]|--[\w-]{{0,40}}(?:{_WORDS}|token|key)\s)\s*"
    r"(?:(?:Bearer|Basic)\s+)?(?P<value>'[^']*'|\"[^\"]*\"|[^\s,;)]+)|Bearer\s+(?P<bearer>\S+)",
    re.IGNORECASE,
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{20,}")


def digest(content: bytes | memoryview) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()[:12]}"


def is_secret(name: str, value: object) -> bool:
    """By the name's words, so `hfToken` and `--api-key` count, and `tokenizer` doesn't."""
    if isinstance(value, float | None) or (isinstance(value, int) and abs(value) < 1000):
        return False  # a setting, such as `use_auth_token=True` or `second_pass=2`
    words = re.sub(r"[^a-z]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")
    return bool(_SECRET_NAME.search(words)) and not _TOKENIZERS_OWN.search(words)


def redact(text: str) -> str:
    """Hides logins and `password=...`. A long random word may be a key or a commit's id, so it
    becomes a digest, which shows a change and gives nothing away."""
    text = _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(f"{HIDDEN}@", text))
    text = _ASSIGNED.sub(lambda m: m.string[m.start() : m.start(m.lastgroup or 0)] + HIDDEN, text)
    return _LONG_WORD.sub(lambda m: _unless_random(m[0]), text)


def _unless_random(word: str) -> str:
    """A name such as `Qwen2ForSequenceClassification` is mostly long runs of small letters."""
    in_words = sum(map(len, re.findall(r"[A-Z]?[a-z]{2,}", word)))
    is_name = sum(map(str.isdigit, word)) <= 2 and in_words > 0.8 * len(word)
    return word if is_name else f"<{digest(word.encode())}>"
