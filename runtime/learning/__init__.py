"""Objectives and optimisers."""
