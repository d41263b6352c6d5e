"""Export of trained policies to formats that do not depend on rlkit."""
