"""``sweep`` and ``demo``, which measure a step under each solver and budget."""
