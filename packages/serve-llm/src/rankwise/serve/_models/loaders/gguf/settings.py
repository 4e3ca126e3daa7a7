"""The keys under a GGUF file's architecture. One that nothing reads is refused."""

import math
from typing import Any, TypeVar

from rankwise.comm import SetupError
from rankwise.serve._models.loaders.gguf.header import GgufHeader

T = TypeVar("T")

# Some only size weights, and a weight that the model has no place for is refused.
_WITHOUT_EFFECT = """
    vocab_size tensor_data_layout attention.layer_norm_epsilon attention.layer_norm_rms_epsilon
    rope.scaling.original_context_length rope.scaling.finetuned expert_feed_forward_length
    expert_shared_feed_forward_length ssm.conv_kernel ssm.state_size ssm.group_count ssm.inner_size
    ssm.time_step_rank
"""
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["expert_count", "expert_used_count", "expert_shared_count"], (0,)),
    **dict.fromkeys(["expert_group_count", "expert_group_used_count"], (0, 1)),
    "expert_gating_func": (1,),  # softmax
    "expert_weights_scale": (0, 1),
    "attention.causal": (True,),
    "attention.rope_pattern": (True,),
    "rope.scaling.attn_factor": (1,),
}


class GgufSettings:
    def __init__(self, header: GgufHeader) -> None:
        self.header, self._prefix = header, header.get("general.architecture", str) + "."
        self._known = set(_WITHOUT_EFFECT.split())
        self._by_key = {
            key.removeprefix(self._prefix): _same_for_all_layers(value)
            for key, value in header.metadata.items()
            if key.startswith(self._prefix)
        }

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self._known.add(key)
        return self.header.checked(self._prefix + key, self._by_key.get(key, default), kind)

    def count(self, key: str, default: int | None = None) -> int:
        return self.get(key, int, default)

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 <= (value := self.get(key, float, default)) < math.inf:
            raise self.invalid(key)
        return value

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer. Given as a period, it is false for the last layer of each."""
        self._known.add(key)
        layers, value = self.count("block_count"), self._by_key.get(key, period)
        if isinstance(value, bool):
            return [value] * layers
        if isinstance(value, int):
            return [value == 0 or (layer + 1) % value != 0 for layer in range(layers)]
        if not isinstance(value, list) or len(value) != layers:
            raise self.invalid(key)
        return [bool(each) for each in value]

    def require(self, key: str, *supported: object) -> None:
        """The key may also be left out."""
        self._known.add(key)
        if key in self and self._by_key[key] not in supported:
            raise self.refusal(key)

    def refuse_others(self) -> None:
        for key in [key for key in self._by_key if key not in self._known]:
            self.require(key, *_NEUTRAL.get(key, ()))

    def refusal(self, key: str) -> SetupError:
        return self.unsupported(f"{self._prefix + key!r:.200} set to {self._by_key[key]!r:.80}")

    def unsupported(self, what: str) -> SetupError:
        return SetupError(f"{self.header.path} has {what}, which is not supported")

    def invalid(self, key: str) -> SetupError:
        return self.header.invalid(f"has {self._prefix}{key} as {self._by_key[key]!r:.80}")


def _same_for_all_layers(value: Any) -> Any:
    is_repeated = isinstance(value, list) and value and value.count(value[0]) == len(value)
    return value[0] if is_repeated else value
