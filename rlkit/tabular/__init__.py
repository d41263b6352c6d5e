"""Finite Markov decision processes with explicit transition tables."""
