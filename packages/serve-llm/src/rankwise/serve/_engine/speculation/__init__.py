"""Speculative decoding: guessing tokens, so that one step can check several.

A guess is accepted only if it is the token that its position samples anyway. So nothing in this
folder can change an answer; it only decides how long the answer takes.
"""
