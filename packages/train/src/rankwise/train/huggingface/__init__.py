"""Training with Hugging Face's libraries."""

__all__: list[str] = []
