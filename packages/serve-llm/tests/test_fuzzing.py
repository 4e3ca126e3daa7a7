"""A damaged checkpoint gives a SetupError or logits. `test_sanitizer.py` tries many more."""

import contextlib
import functools
import json
import os
import shutil
import struct
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankwise.comm import SetupError
from rankwise.serve._frontend.gguf_files import generation_folder, tokenizer_folder
from rankwise.serve._frontend.tokenizer_files import load_tokenizer
from rankwise.serve._models.loaders.gguf import source_of
from testkit.layouts import lone_logits
from testkit.quantized import DATA, MIXED, gguf_sized, write_gguf

fuzzing = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
pytestmark = pytest.mark.timeout(900)

PARTS = sorted(MIXED.parent.glob("*.gguf"))
NUMBERS = [*range(34), 64, 255, 256, 257, 512, 2**22, 2**31, 2**32 - 1]


def places_of_numbers(path):
    """Where the header has counts, types, sizes and offsets: after each name, and at its start."""
    header, data = source_of(str(MIXED)).header, path.read_bytes()
    ends = [data.find(name.encode()) + len(name) for name in [*header.metadata, *header.tensors]]
    return sorted({end + step for end in [4, *ends] for step in range(0, 32, 4)})


NUMBER_PLACES = [places_of_numbers(path) for path in PARTS]


@st.composite
def damaged_part(draw):
    index = draw(st.integers(0, len(PARTS) - 1))
    data = bytearray(PARTS[index].read_bytes())
    for _ in range(draw(st.integers(1, 2))):
        kind = draw(st.sampled_from(["number"] * 6 + ["header", "anywhere"]))
        if kind == "number":
            place = draw(st.sampled_from(NUMBER_PLACES[index]))
            struct.pack_into("<I", data, place, draw(st.sampled_from(NUMBERS)))
        else:
            place = draw(st.integers(0, 12_000 if kind == "header" else len(data) - 8))
            noise = draw(st.binary(min_size=1, max_size=8))
            data[place : place + len(noise)] = noise
    return index, data


@fuzzing
@given(damaged_part())
def test_damaged_gguf(tmp_path, damage):
    for index, part in enumerate(PARTS):
        (tmp_path / part.name).write_bytes(damage[1] if index == damage[0] else part.read_bytes())
    with contextlib.suppress(SetupError):
        assert len(lone_logits(tmp_path / MIXED.name, [1, 399, 7])) == 3
    with contextlib.suppress(SetupError):
        source = source_of(str(tmp_path / MIXED.name))
        with generation_folder(source), tokenizer_folder(source) as folder:
            assert load_tokenizer(folder, None, False)


@functools.cache
def header_of(family):
    return source_of(str(write_gguf(gguf_sized(family), "Q4_0")[0])).header


@pytest.mark.heavy
@fuzzing
@given(st.sampled_from(["qwen2_moe", "granitemoe", "gemma3_text", "phi4", "smollm3"]), st.data())
def test_gguf_keys_that_dont_fit_the_weights(family, data):
    header = header_of(family)
    name = header.metadata["general.architecture"]
    keys = [key for key in header.metadata if key.startswith(name)]
    keys += [f"{name}.attention.sliding_window_pattern", f"{name}.rope.scaling.type"]
    values = [*NUMBERS, -1, 0.5, 1e38, float("nan"), True, [], [1, 2], "yarn", "longrope"]
    changes = data.draw(st.dictionaries(st.sampled_from(keys), st.sampled_from(values), max_size=2))
    changed = replace(header, metadata=header.metadata | changes)
    reading = mock.patch(f"{source_of.__module__}.read_header", return_value=changed)
    with reading, contextlib.suppress(SetupError):
        assert len(lone_logits(header.path, [1, 256, 7])) == 3


@fuzzing
@given(st.sampled_from(["awq", "gptq-4", "gptq-8"]), st.data())
def test_safetensors_that_dont_fit_their_config(tmp_path, name, data):
    """Shapes and dtypes change so that the file stays valid, or safetensors would refuse it."""
    folder = shutil.copytree(DATA / name, tmp_path / name, dirs_exist_ok=True)
    stored, config = (folder / "model.safetensors").read_bytes(), folder / "config.json"
    end = 8 + int.from_bytes(stored[:8], "little")
    header, written = json.loads(stored[8:end]), json.loads(config.read_text())
    if data.draw(st.booleans()):
        key = data.draw(st.sampled_from([key for key in header if "proj" in key]))
        size = header[key]["data_offsets"][1] - header[key]["data_offsets"][0]
        dtype, width = data.draw(st.sampled_from([("I32", 4), ("F16", 2), ("I8", 1), ("F32", 4)]))
        rows = data.draw(st.sampled_from([1, 2, 4, 8]))
        shapes = [[size // width], [rows, size // width // rows], [size // width // rows, rows]]
        header[key] |= {"dtype": dtype, "shape": data.draw(st.sampled_from(shapes))}
    else:
        keys = [*written["quantization_config"], "quant_method", "checkpoint_format"]
        values = [*NUMBERS, -1, None, True, [], {}, "fp8", "gptq", "awq", "compressed-tensors"]
        key, value = data.draw(st.sampled_from(keys)), data.draw(st.sampled_from(values))
        written["quantization_config"][key] = value
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + stored[end:])
    config.write_text(json.dumps(written))
    with contextlib.suppress(SetupError):
        assert len(lone_logits(folder, [1, 256, 7])) == 3
