"""Choosing a LoRA adapter from Python."""

import os
from dataclasses import dataclass

from rankwise.serve._errors import RequestError


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter. The name and the id are only labels.

    The path is a folder, a name on the hub, or the `adapter` that `LLM.update_weights` was given.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False  # reads it again, even if its files seem unchanged

    def __post_init__(self) -> None:
        if not (isinstance(self.lora_path, str | os.PathLike) and self.lora_path):
            raise RequestError("lora_path must be an adapter's folder or hub name", "lora_path")
        object.__setattr__(self, "lora_path", os.fspath(self.lora_path))

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
