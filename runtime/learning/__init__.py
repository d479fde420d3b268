"""Fitting weights: minimise `mean loss + l2/2 * sum(w**2) + l1 * sum(abs(w))`.

examples -> parts (grounded, each with its own keys) -> feature counts -> space of free weights
a loss for each part -> their sum, as a function of one vector -> an optimiser's steps -> training
"""
