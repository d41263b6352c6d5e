"""Tools that combine a specific task with a specific agent."""
