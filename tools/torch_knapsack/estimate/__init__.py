"""
Says whether a training step fits a card, without the card and without weights.

    question.py  the arguments, checked, and the order in which steps are tried
    cards.py     a card by its name or size
    setup.py     what can differ between two steps of one model
    hf_steps.py, own_steps.py  a step on fake tensors, from a configuration or a function
    training.py  LoRA, 4-bit weights, FSDP2 and the optimizer around that
    dry/         a card that is not there: its tensors, its allocator and its kernels
    trials.py    its steps under ``MemoryLimit``'s controller, and as the rivals take them
    search.py    the largest size that fits, and the smallest changes
    answer.py, plot.py  the result
"""

from .answer import Estimate
from .question import estimate
from .setup import EstimateError


__all__ = ["estimate", "Estimate", "EstimateError"]
