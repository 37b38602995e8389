"""One file for each algorithm: its config, its policy from the template, and its training step."""
