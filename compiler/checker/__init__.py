"""From syntax to a typed `Program`: names, types, axes and linearity in the weights."""
