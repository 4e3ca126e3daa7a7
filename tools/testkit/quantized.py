"""Quantised weights and checkpoints, each with its values as the format's own package has them."""

import copy
import functools
import json
import shutil
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from rankwise.serve._frontend.gguf_files import tokenizer_folder
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._kernels.quantized import Coding, Format, Quantized, Rows, touched
from rankwise.serve._models.loaders.gguf import source_of
from rankwise.serve._models.loaders.gguf.blocks import BLOCK_TYPES, unpack
from testkit.gguf_conversion import (
    architecture_of,
    converted_settings,
    converted_tensors,
    gguf_name,
    heads_to_interleave,
)
from testkit.models import one_thread, reference_model, tiny_checkpoint

DATA = Path(__file__).parents[2] / "packages/serve-llm/tests/data"
MIXED = DATA / "gguf/tiny-Q4_K_M-00001-of-00002.gguf"  # every type, from llama-quantize
# Beside GGUF's, the forms that safetensors have.
_OTHER_FORMATS = {
    "int4-zeros": Format(Coding.INT4, 8, 64, torch.bfloat16, has_submins=True),
    "int8-zeros": Format(Coding.INT8, 128, 512, torch.float32, has_submins=True),
    "fp8": Format(Coding.FP8, 0, 128, torch.float32),
}
KINDS = [*BLOCK_TYPES, *_OTHER_FORMATS]
WIDTH = 512
# What else must change for rows to be whole groups, and for the config to be one that GGUF holds.
_FOR_GGUF = {
    "llama": {"rope_parameters": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"head_dim": 48},
    "qwen2_moe": {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 160},
    "qwen3_moe": {"moe_intermediate_size": 96, "head_dim": 48},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 32},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "num_hidden_layers": 6,
        "sliding_window_pattern": 6,
    },
    "smollm3": {"num_hidden_layers": 4},
}

_scratch = tempfile.TemporaryDirectory(prefix="rankwise-quantized-")


def _new_folder():
    return Path(tempfile.mkdtemp(dir=_scratch.name))


def random_weight(kind, outputs, inputs=range(WIDTH), seed=0):
    """Some inputs of a matrix that has every code, and their values."""
    random = np.random.default_rng(seed)
    make = _random_blocks if kind in BLOCK_TYPES else _random_codes
    form, read, values = make(kind, random, outputs, inputs)
    return Quantized(form, range(outputs), inputs, read), values[:, inputs.start : inputs.stop]


def _random_blocks(name, random, outputs, inputs):
    kind = BLOCK_TYPES[name]
    blocks = random.integers(256, size=(outputs, WIDTH // kind.format.span, kind.bytes))
    halves = (blocks := blocks.astype(np.uint8)).view(np.float16)
    for place in [-1] if name == "Q6_K" else [0, 1][: 1 + kind.format.has_mins]:
        halves[..., place] = random.normal(0, 0.01, halves.shape[:2])
    values = gguf.dequantize(blocks.reshape(outputs, -1), gguf.GGMLQuantizationType[name])
    own = np.ascontiguousarray(blocks[:, touched(inputs, kind.format.span)])
    return kind.format, lambda rows: unpack(kind, own[rows], inputs), torch.from_numpy(values)


def _random_codes(name, random, outputs, inputs):
    form = _OTHER_FORMATS[name]
    shape, count = (outputs, WIDTH // form.span), 2**form.coding.bits
    codes = torch.from_numpy(random.integers(count, size=(outputs, WIDTH))).byte()
    scales = torch.from_numpy(random.normal(0, 0.01, shape)).to(form.scale_dtype)
    zeros = torch.from_numpy(random.integers(count, size=shape)).repeat_interleave(form.span, 1)
    if name == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
        values, submins = codes.view(torch.float8_e4m3fn).float(), None
    else:
        values = (codes - zeros).float()
        submins = (zeros - form.zero)[:, ::32][:, touched(inputs, 32)].to(torch.int8)
    own = codes.unflatten(1, (-1, 32))[:, touched(inputs, 32)].flatten(1)

    def read(rows):
        own_scales = scales[rows][:, touched(inputs, form.span)]
        return Rows(own[rows], own_scales, submins=None if submins is None else submins[rows])

    return form, read, values * scales.float().repeat_interleave(form.span, 1)


def model_with(config, weights):
    """transformers' model in float32, with those weights."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    missing, extra = model.load_state_dict(weights, strict=False)
    assert set(missing) <= {"lm_head.weight"}
    assert not extra
    return model.eval().requires_grad_(False)


@one_thread()
def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


@functools.cache
def mixed_reference():
    config = transformers.AutoConfig.from_pretrained(DATA / "gguf/source-config.json")
    readers = [gguf.GGUFReader(path) for path in MIXED.parent.glob("*.gguf")]
    stored = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
    weights = {}
    for name, _ in transformers.LlamaForCausalLM(config).named_parameters():
        tensor = stored[gguf_name(config, name)]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if heads := heads_to_interleave(config, name):
            weight = weight.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        weights[name] = weight
    return model_with(config, weights)


def write_gguf(folder, kind="F32", settings=None, tensors=None, name="model.gguf"):
    """A folder's model and tokenizer, through the gguf package, and the weights that it then has.

    `settings` and `tensors` add to the file, or with None take away.
    """
    model, path = reference_model(folder), _new_folder() / name
    config, (stored, weights) = model.config, converted_tensors(model, kind)
    writer, own = gguf.GGUFWriter(path, architecture_of(config)), converted_settings(config)
    own |= gguf_vocabulary(
        transformers.TokenizersBackend.from_pretrained(folder), config.vocab_size
    )
    for key, value in (own | (settings or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(key, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, weights


def gguf_tokenizer(path):
    with tokenizer_folder(source_of(str(path))) as folder:
        return Tokenizer(folder, None, None, False)


def gguf_vocabulary(tokenizer, size):
    added = {i: 3 if token.special else 4 for i, token in tokenizer.added_tokens_decoder.items()}
    ids = range(size)
    tokens = tokenizer.convert_ids_to_tokens(ids)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [token or f"[PAD{i}]" for i, token in enumerate(tokens)],
        "tokenizer.ggml.token_type": [added.get(i, 1 if tokens[i] else 5) for i in ids],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges] or None,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def gguf_sized(family, **overrides):
    """Rows are whole groups, but a head is not: its 16 or 48 inputs start and end inside them."""
    shape = {"hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 2}
    inner = "n_inner" if family == "gpt2" else "intermediate_size"
    return tiny_checkpoint(family, **shape | {inner: 288} | _FOR_GGUF.get(family, {}) | overrides)


def with_tokenizer(checkpoint):
    folder = shutil.copytree(checkpoint, _new_folder(), dirs_exist_ok=True)
    for path in tiny_checkpoint("llama").iterdir():
        if path.name.startswith(("tokenizer", "chat_template")):
            shutil.copy(path, folder)
    return folder


@functools.cache
@one_thread()
def compressed_checkpoint(preset, **changes):
    """A folder that compressed-tensors wrote, and the weights as it decompresses them."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    shape = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
    source = tiny_checkpoint("qwen2", num_hidden_layers=2, intermediate_size=384, **shape)
    model = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    # So one layer's queries, keys and values are stored in two ways.
    ignore = ["lm_head", "model.layers.1.self_attn.k_proj"]
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore)
    ct.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = (*layer.weight_scale.shape, 1)[:2]
            height, _ = scheme.weights.block_structure or (len(layer.weight) // rows, 0)
            blocks = [part.chunk(columns, 1) for part in layer.weight.split(height)]
            ends = torch.tensor([[block.aminmax() for block in row] for row in blocks])
            scale, zero = calculate_qparams(*ends.unbind(2), scheme.weights)
            layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.copy_(zero.view_as(layer.weight_zero_point))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(1)
    compressor, folder = ModelCompressor.from_pretrained_model(model), with_tokenizer(source)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    names = dict(reference_model(source).named_parameters())
    return folder, {name: x.float() for name, x in model.named_parameters() if name in names}
