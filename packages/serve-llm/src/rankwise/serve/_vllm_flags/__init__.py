"""What becomes of each of vLLM's flags, on the command line and as a keyword of `LLM`."""
