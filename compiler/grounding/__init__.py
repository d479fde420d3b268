"""From a program and its examples to arrays."""
