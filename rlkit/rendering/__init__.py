"""Figures and videos, rendered without a display."""
