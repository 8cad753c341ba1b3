"""The strategy that limits saved bytes, with a knapsack solver."""
