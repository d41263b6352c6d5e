"""The classical controllers, and the linear model that they are designed for."""
