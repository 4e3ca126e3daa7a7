"""llama.cpp's GGUF files, which hold a model's config, tokenizer and weights."""

from rankwise.serve._models.loaders.gguf.header import GgufHeader
from rankwise.serve._models.loaders.gguf.reader import GgufReader
from rankwise.serve._models.loaders.gguf.source import GgufSource, source_of
from rankwise.serve._models.loaders.gguf.tensors import as_stored

__all__ = ["GgufHeader", "GgufReader", "GgufSource", "as_stored", "source_of"]
