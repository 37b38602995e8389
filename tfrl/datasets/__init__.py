"""Logged experience: reading, recording and streaming it, and drawing from it to learn."""
