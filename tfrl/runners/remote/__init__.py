"""Sampling and replay on Ray. No other package imports Ray, and nothing imports this one unasked."""
