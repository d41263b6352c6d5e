"""DQN on Stable-Baselines3, for many environments at once."""
