"""Recipes: their schema, loading, and the trust check for the code that they name."""
