"""Training on a third-party Gymnasium `VectorEnv`."""
