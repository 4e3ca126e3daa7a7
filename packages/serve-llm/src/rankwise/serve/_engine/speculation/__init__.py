"""Speculative decoding: guessing tokens, so that one step can check several.

A guess is accepted only if it is the token that its position samples anyway. So this folder
decides only which rows share a step, and with the native kernels that changes no bit.
"""
