"""Batches of experience, and their returns."""
