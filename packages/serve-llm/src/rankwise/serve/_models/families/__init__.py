"""The architectures that can be served. Each is only data; `layers/decoder.py` computes."""

from rankwise.serve._models.families.family import Family
from rankwise.serve._models.families.gemma import GEMMA2, GEMMA3, GEMMA3_TEXT
from rankwise.serve._models.families.gpt2 import GPT2
from rankwise.serve._models.families.granite import GRANITE, GRANITE_MOE
from rankwise.serve._models.families.internlm2 import INTERNLM2
from rankwise.serve._models.families.llama import LLAMA
from rankwise.serve._models.families.mistral import MINISTRAL, MISTRAL
from rankwise.serve._models.families.mixtral import MIXTRAL
from rankwise.serve._models.families.olmo import OLMO2, OLMOE
from rankwise.serve._models.families.phi3 import PHI3
from rankwise.serve._models.families.qwen import QWEN2, QWEN3
from rankwise.serve._models.families.qwen_moe import QWEN2_MOE, QWEN3_MOE
from rankwise.serve._models.families.smollm3 import SMOLLM3

__all__ = ["FAMILIES", "Family"]

FAMILIES = (
    LLAMA,
    MISTRAL,
    MINISTRAL,
    MIXTRAL,
    QWEN2,
    QWEN2_MOE,
    QWEN3,
    QWEN3_MOE,
    GEMMA2,
    GEMMA3_TEXT,
    GEMMA3,
    PHI3,
    GRANITE,
    GRANITE_MOE,
    OLMO2,
    OLMOE,
    SMOLLM3,
    INTERNLM2,
    GPT2,
)
