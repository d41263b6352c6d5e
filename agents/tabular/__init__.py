"""Tabular Q-learning, compiled with numba. It does not import torch."""
