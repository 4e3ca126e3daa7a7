"""How reasoning models mark their thinking."""

REASONING_PARSERS = ("deepseek_r1", "qwen3")
