"""
Says whether a training step fits a card, without the card and without weights.

    question.py   the order in which all else is done
    arguments.py, setup.py, cards.py, optimizers.py   what is asked
    sources/      a step on fake tensors, from a configuration or a function
    training.py   what goes around that: adapters.py, quantized.py, FSDP2 and the optimizer
    anatomy.py    the model's sizes
    dry/          a card that is not there: its tensors, its allocator and its kernels
    trials.py     its steps under ``MemoryLimit``'s controller, and as the rivals take them
    speed.py      their time
    search.py     the largest size that fits
    changes.py    what can be changed: to fit, in advice.py, and to gain time, in faster.py
    answer.py, script.py, plot.py   the result
"""

from .answer import Estimate
from .question import estimate
from .setup import EstimateError


__all__ = ["estimate", "Estimate", "EstimateError"]
