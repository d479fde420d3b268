"""A whole fit: the choice of a loss and an optimiser, and what happens around their steps."""
