"""What every engine shares: its interface, options, budget and report, and the scores of assignments."""
