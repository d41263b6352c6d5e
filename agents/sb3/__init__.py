"""Models of Stable-Baselines3's classes: settings, construction, checkpoints and the adapter."""
