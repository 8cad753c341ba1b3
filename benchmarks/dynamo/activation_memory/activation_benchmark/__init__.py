"""
Measures the memory, recomputation and time of a training step.

It imports nothing that an unpatched PyTorch lacks, so that the same code measures both.
"""
