"""Tensor- and pipeline-parallel LLM serving."""

from rankwise.serve import _version_check  # noqa: F401

# isort: split
from rankwise.comm import SetupError
from rankwise.serve._errors import RequestError
from rankwise.serve._llm import LLM, CompletionOutput, Logprob, RequestOutput, TokensPrompt
from rankwise.serve._lora_request import LoRARequest
from rankwise.serve._params import SamplingParams, StructuredOutputsParams
from rankwise.serve._pooling import EmbeddingOutput, EmbeddingRequestOutput, PoolingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SetupError",
    "StructuredOutputsParams",
    "TokensPrompt",
]
