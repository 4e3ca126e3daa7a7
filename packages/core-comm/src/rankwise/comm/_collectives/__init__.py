"""Communicators: the checks that all share, and the transports under them."""
