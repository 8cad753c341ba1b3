"""The searches for a plan: within saved bytes, within a peak, and along a frontier."""
