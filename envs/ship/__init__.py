"""Ship encounters under the COLREGs: simulation, scoring and two environments."""
