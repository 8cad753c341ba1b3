"""The peak memory of a plan."""
