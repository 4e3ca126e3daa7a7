"""Text in, text out: the side of serving that knows about tokenizers and requests."""
