"""Run directories: checkpoints, fingerprints, inputs and logs."""
