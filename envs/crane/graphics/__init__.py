"""Figures, frames and videos of a crane, and its teleoperation window."""
