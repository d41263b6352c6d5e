"""Gantry and slewing cranes that must bring a swinging load to rest at a goal position."""
