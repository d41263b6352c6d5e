"""The `helm` environment: the agent orders course and speed directly."""
