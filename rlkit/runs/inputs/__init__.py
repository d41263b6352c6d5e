"""The input files of a run: observing reads, recording digests and substituting stored copies."""
