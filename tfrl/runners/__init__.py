"""Sampling: in this process, in one compiled loop, or on Ray."""
