"""Readers of scenario, track and land files."""
