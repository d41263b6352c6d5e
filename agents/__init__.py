"""Task-independent learning algorithms. Importing this package imports none of them."""
