"""What a model is, where its files are, and which part of it each rank holds."""
