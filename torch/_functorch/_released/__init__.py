"""
Import paths that torch-knapsack has released, for programs that use them.

This folder is on the path of ``torch._functorch._activation_checkpointing``, so its
modules import under that name. Nothing in PyTorch imports them.
"""
