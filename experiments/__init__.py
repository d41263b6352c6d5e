"""The built-in studies, their recipes, and the study API."""
