"""Stores rows and draws them, in NumPy alone, so that a replay shard stays light."""
