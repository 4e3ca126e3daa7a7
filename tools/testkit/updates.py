"""The one question that tests ask an `LLM` before and after it gets new weights."""

from rankwise.serve import LLM, LoRARequest, SamplingParams
from testkit.models import random_tokens

PROMPT = random_tokens(70)  # two blocks of it go to the prefix cache
COMMON = {"dtype": "float16", "enable_lora": True}
POLICY = LoRARequest("policy", 1, "policy")
QUERY, KEY, UP = (
    f"model.layers.2.{module}.weight"
    for module in ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj")
)


def generate(llm, adapter=None, length=4):
    params = SamplingParams(max_tokens=length, logprobs=3, seed=1, ignore_eos=True)
    return llm.generate(PROMPT, params, lora_request=adapter, use_tqdm=False)[0]


def ask(llm, adapter=None, length=4):
    return generate(llm, adapter, length).outputs[0].logprobs


def fresh_answer(folder, **options):
    with LLM(folder, **COMMON | options) as fresh:
        return ask(fresh)
