"""
Runs a step under a limit without the card: on fake CPU tensors, and with no generated code.

The controller, the tracker, the search and the allocation are those of a real step.

    tensors.py   tensors that take no memory, and the few values that eager code reads
    blocks.py    the caching allocator
    memo.py      their mode, which is quick for an op that it has seen
    cuda_ops.py  the kernels that CUDA would choose, and what they cost
    backend.py   Inductor up to its partitioner, and then only a plan's allocations
    shards.py    FSDP2
    repeats.py   the layers that a step without a limit need not run
    run.py       the steps
"""
