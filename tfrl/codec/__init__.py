"""Encodes observations, actions and rewards for a network, and decodes its actions for the environment."""
