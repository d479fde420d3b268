"""Optimisers. Each yields a `Step` for its start and one for each iteration."""
