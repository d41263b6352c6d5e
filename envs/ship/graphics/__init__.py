"""Figures and videos of encounters."""
