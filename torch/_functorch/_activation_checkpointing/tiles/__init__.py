"""Joint graphs that compute the same in less memory: in tiles, or recomputing twice."""
