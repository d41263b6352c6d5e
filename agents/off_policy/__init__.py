"""The collector and replay buffer that DQN, SAC and TD3 share, and the updates of SAC and TD3."""
