"""Learning from a system that calls you."""
