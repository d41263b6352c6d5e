"""Saving and restoring the state of learners, environments, wrappers and callbacks."""
