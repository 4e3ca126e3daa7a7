"""The HTTP server. `openai` has what is particular to that API."""
