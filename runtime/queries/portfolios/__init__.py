"""Engines that are made of other engines: each runs the methods of a plan, and gives the best that they found."""
