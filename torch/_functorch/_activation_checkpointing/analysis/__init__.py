"""Read-only facts about a joint graph."""
