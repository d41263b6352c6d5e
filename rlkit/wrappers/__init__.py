"""Wrappers of a `BatchedEnv`."""
