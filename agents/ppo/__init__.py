"""Feed-forward and recurrent PPO, as a subclass of Stable-Baselines3's."""
