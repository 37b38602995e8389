"""All that is particular to contextual bandits."""
