"""
The machinery behind ``torch.utils.memory_limit.MemoryLimit``.

    a step -> tracker -> Trace --+
                                 +-> allocate -> a PlanSpec for each graph -> compile
    a graph -> its frontier -----+

``controller.py`` decides when each of these runs.
"""
