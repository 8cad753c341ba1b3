"""The workings of limits on memory that reach beyond one graph's partitioner."""
