"""Predicts the live bytes of a graph from its buffers and the backend that runs it."""
