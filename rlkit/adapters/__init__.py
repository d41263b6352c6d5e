"""Between the batched core and the environment interfaces of Gymnasium and SB3."""
