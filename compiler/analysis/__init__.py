"""What can be read off a ground graph before any inference: components, orderings, colourings, ruled-out states."""
