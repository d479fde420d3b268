"""What a fitted model says of its own examples: new draws of them, their residuals, and a mixture's components."""
