"""FrozenLake on arbitrary maps, with obstacles that add a traversal cost."""
