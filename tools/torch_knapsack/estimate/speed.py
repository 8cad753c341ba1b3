"""From the times of a step's kernels to that of the step, on all of its cards."""

from typing import NamedTuple

from .anatomy import Anatomy
from .cards import Choice
from .dry.run import Seconds
from .setup import Setup


# A card that never rests runs its kernels at this share of their speed alone. It is fitted to
# the steps of ``check_estimate --speed``, which are then off by no more than STEP_ERROR.
_SUSTAINED = 0.9
STEP_ERROR = 0.17
# One whose matmuls reach this share of its peak is not short of power, and is not slowed.
_UNSLOWED = 0.95
# The shares of a link's peak that NCCL's all-gather gets in NVIDIA's published timings.
_OF_NVLINK, _OF_PCIE = 0.7, 0.4
# Each card is taken to have a network adapter of 400 Gb/s. NCCL uses all of a machine's.
_CARDS_IN_A_MACHINE, _ADAPTER_BANDWIDTH = 8, 46e9


class StepTime(NamedTuple):
    total: float
    # The parts that a longer step or a larger batch would not make longer.
    update: float
    communication: float


def _bandwidth(choice: Choice, cards: int) -> float:
    """The bytes of whole tensors that a gather or a scatter handles in a second."""
    bandwidth = _OF_NVLINK * choice.nvlink_bandwidth
    bandwidth = bandwidth or _OF_PCIE * 1e9 * choice.card.link_bandwidth
    if cards > _CARDS_IN_A_MACHINE:
        bandwidth = min(bandwidth, _CARDS_IN_A_MACHINE * _ADAPTER_BANDWIDTH)
    return bandwidth * cards / (cards - 1)


def _communication(
    forward: float, backward: float, anatomy: Anatomy, bandwidth: float
) -> float:
    """
    What FSDP2 does not hide in a batch. It gathers a layer's weights for each pass, and
    scatters its gradients, while a neighbor runs. Nothing runs beside those of the rest.
    """
    outside_bytes, outside_trained_bytes = anatomy.outside_bytes
    gather = (anatomy.weights.nbytes - outside_bytes) / bandwidth
    scatter = (anatomy.trained.nbytes - outside_trained_bytes) / bandwidth
    # The first layer's gather, and its scatter, have no neighbor.
    ends = anatomy.layer_bytes / bandwidth * (1 + scatter / gather) if gather else 0
    exposed = ends + (outside_bytes + outside_trained_bytes) / bandwidth
    return exposed + max(gather - forward, 0) + max(gather + scatter - backward, 0)


def step_time(
    seconds: Seconds, setup: Setup, anatomy: Anatomy, choice: Choice
) -> StepTime:
    share = 1 if choice.card.kernels.arithmetic > _UNSLOWED else _SUSTAINED
    forward, backward, adding, update = (x / share for x in seconds)
    batches, communication = setup.accumulate, 0.0
    if setup.cards > 1:
        bandwidth = _bandwidth(choice, setup.cards)
        communication = batches * _communication(forward, backward, anatomy, bandwidth)
    total = batches * (forward + backward) + (batches - 1) * adding
    return StepTime(total + update + communication, update, communication)
