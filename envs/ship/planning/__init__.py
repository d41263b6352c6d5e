"""The `ship` environment: the agent selects when and to which side to avoid, a planner how."""
