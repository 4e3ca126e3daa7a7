"""Talking to a running OpenAI-compatible server: `rankwise chat` and `complete`."""
