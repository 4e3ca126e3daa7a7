"""The architectures that can be served. Each is only data; `layers/decoder.py` computes."""

from rankwise.serve._models.families.family import Family
from rankwise.serve._models.families.gpt2 import GPT2
from rankwise.serve._models.families.internlm2 import INTERNLM2
from rankwise.serve._models.families.llama import LLAMA
from rankwise.serve._models.families.mistral import MINISTRAL, MISTRAL
from rankwise.serve._models.families.qwen import QWEN2, QWEN3

__all__ = ["FAMILIES", "Family"]

FAMILIES = (LLAMA, MISTRAL, MINISTRAL, QWEN2, QWEN3, INTERNLM2, GPT2)
