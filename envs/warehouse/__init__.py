"""Warehouse floors: the study's twelve zones, Moving AI maps and edge lists."""
