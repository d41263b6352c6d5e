"""Recipes and the operations on them: train, resume, evaluate, render, export and record."""
