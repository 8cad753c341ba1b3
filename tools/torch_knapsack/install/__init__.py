"""``apply``, ``status`` and ``revert``, on an install or a checkout. None imports torch."""
