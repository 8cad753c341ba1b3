"""The machine around the device: its memory, its ranks, and copies to and from it."""
