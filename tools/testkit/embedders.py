"""Embedding models as sentence-transformers saves them, and as its older versions did."""

import json
import shutil

import tokenizers

from testkit.models import END, one_thread, tiny_checkpoint

_OLD_MODES = {"lasttoken": "lasttoken", "mean": "mean_tokens", "cls": "cls_token"}


def with_end_token(family, folder, **overrides):
    """A copy of the tiny checkpoint, whose tokenizer ends each text as Qwen3-Embedding's does."""
    shutil.copytree(tiny_checkpoint(family, **overrides), folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <|end|>", special_tokens=[("<|end|>", END)]
    )
    backend.save(str(folder / "tokenizer.json"))
    return edit(folder, "tokenizer_config.json", pad_token="<|end|>")


def edit(folder, name, **fields):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))
    return folder


def in_old_format(folder, mode, more=("Normalize",)):
    """Adds the files that published models have."""
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(["Transformer", "Pooling", *more])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    modes = {f"pooling_mode_{old}": new == mode for new, old in _OLD_MODES.items()}
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    return edit(folder, "1_Pooling/config.json", word_embedding_dimension=width, **modes)


def saved_anew(base, folder, mode, normalises=True, **options):
    """By the installed version, which keeps no lm_head and no `model.` before a weight's name."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = modules.Transformer(str(base), model_kwargs={"dtype": "float32"})
    pooling = modules.Pooling(layers.get_embedding_dimension(), mode)
    every = [layers, pooling, *[modules.Normalize()] * normalises]
    model = SentenceTransformer(modules=every, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


@one_thread()
def reference_embeddings(folder, texts, **options):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": "float32"})
    return model.encode(texts, batch_size=1, convert_to_tensor=True, **options)
