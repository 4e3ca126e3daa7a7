"""OpenAI's API: the request schemas, and the responses for chat and completions."""
