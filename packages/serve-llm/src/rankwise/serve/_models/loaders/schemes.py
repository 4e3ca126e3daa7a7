"""From a config's `quantization_config` to how its safetensors are packed, or to a refusal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._errors import reason_of
from rankwise.serve._kernels._native import GROUP

_COMPRESSED_FORMATS = ("pack", "int", "float", "naive")


@dataclass(frozen=True)
class Scheme:
    method: str
    bits: tuple[int, ...] = (8,)  # of packed integers; layers may differ
    # How many outputs and inputs may share a scale, beside one output and all of them.
    heights: tuple[int, ...] = ()
    spans: tuple[int, ...] = ()
    zero_offset: int = 0  # what stored zero points lack
    ignored: tuple[str, ...] = ()  # what the checkpoint quantises beside its weights


class _UnsupportedError(Exception):
    pass


def scheme_of(name: str, config: Any) -> Scheme | None:
    if not config:
        return None
    try:
        method = _one_of(config, "quant_method", *_METHODS)
        scheme = _METHODS[method](config)
        for size in (*scheme.heights, *scheme.spans):
            if not isinstance(size, int) or size < 1:
                raise _UnsupportedError(f"a group size of {size!r:.80}")
        if odd := [span for span in scheme.spans if span % GROUP]:
            raise _UnsupportedError(f"a group size of {odd[0]}, no multiple of {GROUP}")
    except _UnsupportedError as error:
        raise SetupError(
            f"{name} is quantised with {error}, which is not supported; take another variant of "
            "it, or its unquantised weights with --quantization q4_0 or q8_0"
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SetupError(
            f"{name} has an invalid quantization_config: {reason_of(error)}"
        ) from error
    return scheme


def _one_of(config: dict[str, Any], key: str, *supported: Any) -> Any:
    """None among `supported` lets the key be missing, empty or false."""
    value = config.get(key) or None
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise _UnsupportedError(f"{key} {config.get(key)!r:.80}")
    return value


def _spans(config: dict[str, Any]) -> tuple[int, ...]:
    return () if config["group_size"] == -1 else (config["group_size"],)


def _awq(config: dict[str, Any]) -> Scheme:
    for key in ("version", "format"):
        _one_of(config, key, None, "gemm")
    _one_of({"zero_point": True} | config, "zero_point", True)
    if str(config.get("backend")).lower() == "llm-awq":
        raise _UnsupportedError("the backend llm-awq")
    return Scheme("awq", (_one_of(config, "bits", 4),), spans=_spans(config))


def _gptq(config: dict[str, Any]) -> Scheme:
    """Whether `desc_act` reordered the inputs shows only in the weights."""
    formats = [_one_of(config, k, None, "gptq", "gptq_v2") for k in ("checkpoint_format", "format")]
    for key in ("is_marlin_format", "dynamic", "adapter"):
        _one_of(config, key, None)
    _one_of(config, "pack_dtype", None, "int32")
    return Scheme(
        "gptq",
        (_one_of(config, "bits", 4, 8),),
        spans=_spans(config),
        zero_offset=0 if "gptq_v2" in formats else 1,
    )


def _fp8(config: dict[str, Any]) -> Scheme:
    _one_of(config, "fmt", None, "e4m3")
    block = tuple(config.get("weight_block_size") or ())
    return Scheme("fp8", heights=block[:1], spans=block[1:], ignored=("activations",))


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    formats = [f"{each}-quantized" for each in _COMPRESSED_FORMATS]
    _one_of(config, "format", "mixed-precision", *formats)
    _one_of(config, "transform_config", None)
    _one_of(config.get("sparsity_config") or {}, "format", None, "dense")
    groups = list(config["config_groups"].values())
    bits, heights = [], []
    spans: list[int] = []
    for group in (group for group in groups if group.get("weights")):
        _one_of(group, "format", None, *formats)
        weights = {"type": "int", "num_bits": 8} | group["weights"]
        is_float = _one_of(weights, "type", "int", "float") == "float"
        bits.append(_one_of(weights, "num_bits", *([8] if is_float else [4, 8])))
        strategy = _one_of(weights, "strategy", "tensor", "channel", "group", "block")
        if strategy == "group":
            spans += _spans(weights)
        elif strategy == "block":
            height, span = weights["block_structure"]
            heights.append(height)
            spans.append(span)
    ignored = {
        "activations": any(
            g.get(f"{side}put_activations") for g in groups for side in ("in", "out")
        ),
        "KV cache": config.get("kv_cache_scheme"),
    }
    named = tuple(name for name in ignored if ignored[name])
    return Scheme("compressed-tensors", tuple(bits), tuple(heights), tuple(spans), ignored=named)


_METHODS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}
