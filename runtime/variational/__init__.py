"""Mean field, belief propagation and mini-buckets."""
