"""Checks ``torch-knapsack estimate`` against the mock GPU and published peaks."""
