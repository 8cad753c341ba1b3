"""What a step did: its calls, its storages and the allocator's figures."""
