"""The standard library: .fg modules only."""
