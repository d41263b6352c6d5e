"""The tasks, a package each. `rlkit.builtin` registers them."""
