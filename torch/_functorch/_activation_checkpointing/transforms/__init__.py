"""Rewrites that let a graph compute the same values in less memory."""
