"""Between the environment's terms and a network's."""
