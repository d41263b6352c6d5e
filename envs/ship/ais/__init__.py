"""Readers of recorded AIS traffic."""
