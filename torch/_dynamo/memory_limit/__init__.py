"""
The machinery behind ``torch.utils.memory_limit.MemoryLimit``.

    calls -> Trace;   Trace + frontiers + Limits -> StepPlan -> run

Each of these imports only from those above it.

    trace/         what a step did: its calls, its storages and the allocator's figures
    plan/          pure: frontiers, the predictor, the allocation and the first guess
    compile/       finds layers, cuts a graph, and compiles one stage of each kind
    host/          pinned memory, the link to it, and the activations and state that are there
    step.py        runs a call as it was planned
    dispatch.py    gives a call its plan and its code
    controller.py  takes what a step showed, and is alone in changing state
"""
