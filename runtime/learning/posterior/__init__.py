"""Draws from the posterior of the weights, by NUTS on the likelihood with the discrete variables summed out."""
