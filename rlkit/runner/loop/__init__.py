"""The training loop that `train` and `resume` share, with its setup, curriculum and checkpoints."""
