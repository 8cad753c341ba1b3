"""Facts about a joint graph, and rewrites that change none of its values."""
