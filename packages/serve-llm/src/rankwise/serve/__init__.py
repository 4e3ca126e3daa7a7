"""Tensor- and pipeline-parallel LLM serving."""

from rankwise.serve._llm import LLM, CompletionOutput, Logprob, RequestOutput
from rankwise.serve._params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
