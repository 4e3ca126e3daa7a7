"""Requests in, tokens out. Nothing here holds a tensor."""
