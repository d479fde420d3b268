"""Samplers, variational methods and decoders, for models that are too wide to eliminate."""
