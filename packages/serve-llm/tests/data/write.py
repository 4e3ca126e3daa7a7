"""Writes the checkpoints beside this file, from random weights, with each format's own tool.

Those tools need an environment of their own, with torch, transformers 4.47, accelerate, datasets,
peft 0.14, sentencepiece and zstandard, and with `pip install --no-deps autoawq auto-gptq`:

    python write.py LLAMA_CPP PYTHON

LLAMA_CPP is built in build/, and PYTHON has what its converter needs.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import sentencepiece
import torch
import transformers

HERE = Path(__file__).parent
TEXTS = ["Licensed under the License,  Version 2.0", " é 日本\n\tx", "<s>the</s> work", "", "  "]
# Every type that Rankwise reads. The gate and up matrices of a layer differ too.
GGUF_TYPES = {
    "0.attn_q": "q4_k",
    "0.attn_k": "f32",
    "0.attn_v": "q6_k",
    "0.attn_output": "q5_k",
    "0.ffn_gate": "q4_0",
    "0.ffn_up": "q5_1",
    "0.ffn_down": "q6_k",
    "1.attn_q": "iq4_xs",
    "1.attn_k": "f16",
    "1.attn_v": "bf16",
    "1.attn_output": "q4_k",
    "1.ffn_gate": "q4_1",
    "1.ffn_up": "iq4_nl",
    "1.ffn_down": "q5_0",
}


def random_llama(folder, **shape):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(max_position_embeddings=512, rms_norm_eps=1e-5, **shape)
    model = transformers.LlamaForCausalLM(config)
    for weight in model.parameters():
        weight.data.normal_(weight.dim() == 1, 0.06)
    model.half().save_pretrained(folder)
    return model


def write_gguf(scratch, llama_cpp, python):
    rope = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "rope_scaling": rope}
    sizes = {"vocab_size": 400, "hidden_size": 256, "intermediate_size": 256}
    random_llama(scratch, num_hidden_layers=2, tie_word_embeddings=True, **sizes, **heads)
    sentencepiece.SentencePieceTrainer.train(
        input=HERE.parent.parent / "LICENSE",
        model_prefix=scratch / "tokenizer",
        vocab_size=400,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    (scratch / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))

    def run(program, *arguments):
        command = [llama_cpp / "build/bin" / program, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    whole, mixed, folder = scratch / "f16.gguf", scratch / "mixed.gguf", HERE / "gguf"
    convert = [python, llama_cpp / "convert_hf_to_gguf.py", scratch, "--model-name", "tiny"]
    subprocess.run([*convert, "--outfile", whole], check=True)
    types = [x for name, kind in GGUF_TYPES.items() for x in ("--tensor-type", f"{name}={kind}")]
    run("llama-quantize", *types, "--token-embedding-type", "q8_0", whole, mixed, "Q4_K_M")
    folder.mkdir()
    run("llama-gguf-split", "--split-max-tensors", "12", mixed, folder / "tiny-Q4_K_M")
    tokenize = ["llama-tokenize", "-m", mixed, "--ids", "--no-escape", "-p"]
    tokens = {text: json.loads(run(*tokenize, text)) for text in TEXTS if text}
    shutil.copy(scratch / "config.json", folder / "source-config.json")
    (folder / "tokens.json").write_text(json.dumps(tokens) + "\n")


def record(folder, weights):
    """The digest of each weight, in float16, as the tool dequantises it."""
    digests = {
        f"{name}.weight": hashlib.sha256((weight.half() + 0).contiguous().numpy()).hexdigest()
        for name, weight in weights.items()
    }
    (folder / "dequantized.json").write_text(json.dumps(digests, indent=1) + "\n")


def write_awq(source, samples):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    model.quantize(None, settings, samples.tolist(), max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(str(HERE / "awq"))
    weights = {
        name: dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32).T
        for name, layer in model.model.named_modules()
        if hasattr(layer, "qweight")
    }
    record(HERE / "awq", weights)


def write_gptq(source, samples, name, **settings):
    from auto_gptq import AutoGPTQForCausalLM, BaseQuantizeConfig
    from auto_gptq.modeling import _base

    config = BaseQuantizeConfig(model_file_base_name="model", **settings)
    with (  # it would use a GPU
        mock.patch.object(_base, "CUDA_0", torch.device("cpu")),
        mock.patch("torch.cuda.is_available", side_effect=[True] + [False] * 999),
        mock.patch("torch.cuda.synchronize"),
    ):
        model = AutoGPTQForCausalLM.from_pretrained(str(source), config)
        model.quantize([{"input_ids": x, "attention_mask": x * 0 + 1} for x in samples])
    model.save_quantized(str(HERE / name), use_safetensors=True)
    weights = {
        key: layer(torch.eye(layer.infeatures).half()).T
        for key, layer in model.model.named_modules()
        if hasattr(layer, "qweight")
    }
    record(HERE / name, weights)


if __name__ == "__main__":
    for old in filter(Path.is_dir, HERE.iterdir()):
        shutil.rmtree(old)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        write_gguf(Path(first), Path(sys.argv[1]), sys.argv[2])
        sizes = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 256}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        random_llama(second, num_hidden_layers=1, tie_word_embeddings=True, **sizes, **heads)
        samples = torch.randint(256, (16, 64))
        write_awq(second, samples)
        write_gptq(second, samples, "gptq-4", bits=4, group_size=64, sym=True, desc_act=False)
        write_gptq(second, samples, "gptq-8", bits=8, group_size=-1, sym=False, desc_act=True)
        write_gptq(second, samples, "gptq-reordered", bits=4, group_size=32, desc_act=True)
