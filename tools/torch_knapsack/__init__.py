"""The torch-knapsack command. Importing this package never imports torch."""
