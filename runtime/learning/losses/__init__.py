"""What a fit minimises on one part of a corpus: the likelihood, the pseudo-likelihood and the hinge loss."""
