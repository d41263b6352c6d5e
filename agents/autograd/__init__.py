"""The components that use autograd: features extractors and custom losses."""
