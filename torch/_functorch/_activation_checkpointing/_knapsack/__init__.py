"""What the solvers in ``knapsack.py`` are built from. It imports nothing of theirs."""
