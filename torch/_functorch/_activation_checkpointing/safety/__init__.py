"""What backward may recompute, and the rewrites that keep gradients right."""
