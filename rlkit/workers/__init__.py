"""Parallel jobs, in local processes or on a Ray cluster."""
