"""Tracing and compiling tensor functions, and the variables and seeds that they use."""
