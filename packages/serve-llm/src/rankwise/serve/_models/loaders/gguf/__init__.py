"""llama.cpp's GGUF files, which hold a model's config, tokenizer and weights."""

from rankwise.serve._models.loaders.gguf.config import as_stored
from rankwise.serve._models.loaders.gguf.header import GgufHeader
from rankwise.serve._models.loaders.gguf.reader import GgufReader
from rankwise.serve._models.loaders.gguf.source import GgufSource, source_of

__all__ = ["GgufHeader", "GgufReader", "GgufSource", "as_stored", "source_of"]
