"""Reports: an HTML page, and its tables and figures as separate files."""
