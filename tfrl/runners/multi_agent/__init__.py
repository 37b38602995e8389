"""Sampling from environments with several agents, into ordinary fragments for ordinary policies."""
