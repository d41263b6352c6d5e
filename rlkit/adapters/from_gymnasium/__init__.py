"""Gymnasium environments and vector environments as a `BatchedEnv`."""
