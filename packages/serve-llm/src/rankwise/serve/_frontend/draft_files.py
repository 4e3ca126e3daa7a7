"""Finding the draft model that `--speculative-config` names."""

import contextlib

from rankwise.comm import SetupError
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.gguf_files import tokenizer_folder
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._log import logger
from rankwise.serve._models.loaders.gguf import source_of
from rankwise.serve._models.loaders.model_info import ModelInfo, read_model
from rankwise.serve._models.loaders.weights import Weights


def find_draft_model(options: EngineOptions, tokenizer: Tokenizer) -> ModelInfo | None:
    """`tokenizer` is the served model's."""
    config, is_dummy = options.speculation, options.load_format == "dummy"
    if config is None or config.method != "draft_model":
        return None
    assert config.model is not None
    try:
        source = source_of(
            config.model,
            config.revision,
            has_weights=not is_dummy,
            download_dir=options.download_dir,
            token=options.hf_token,
        )
        model, _ = read_model(source, options.trust_remote_code)
        Weights(model, is_dummy).check()
    except SetupError as error:
        raise SetupError(f"the draft model in --speculative-config: {error}") from error
    if not _has_same_tokens(model, tokenizer, options.trust_remote_code):
        logger.warning(
            "The draft model %r has another tokenizer, so its drafts will seldom be accepted; "
            "give a smaller model of the same family",
            config.model,
        )
    return model


def _has_same_tokens(model: ModelInfo, tokenizer: Tokenizer, trust_remote_code: bool) -> bool:
    """A family's models may differ in a few special tokens. A draft needs no tokenizer at all."""
    with contextlib.suppress(SetupError), tokenizer_folder(model.source) as folder:
        own = Tokenizer(folder, None, None, trust_remote_code).pretrained.get_vocab()
        same = own.items() & tokenizer.pretrained.get_vocab().items()
        return len(same) >= 0.9 * len(own)
    return True
