"""Fast small networks: flat parameters, manual backward passes and CUDA graphs."""
