"""Long runs and timings. `make bench` runs them all."""
