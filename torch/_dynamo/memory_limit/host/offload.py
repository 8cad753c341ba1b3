"""
Says when each call's saved tensors leave for the host, and when they come back.

It works between autograd nodes, through hooks on what they have saved. So it changes no
code, takes a graph's inputs too, and overlaps copies with graphs that know nothing of each
other. The pass in ``_activation_offloading`` edits one graph, and can do neither.

    forward of call n ends      its copies start, and call n - 1 lets go of the device
    backward of call n begins   the copies back start for call n - 1

A call that does not overlap lets go as its own forward ends, and fetches as its backward begins.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, TYPE_CHECKING

from torch.utils._pytree import tree_leaves
from ..plan.offload import choose_tensors, SLACK
from ..trace.calls import keeps_graph
from ..trace.storages import storages_of
from .link import Held


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from ..plan.graphs import Stage
    from ..plan.offload import Offload
    from ..trace.calls import Call, CallLog
    from ..trace.points import StageId
    from ..trace.tracker import Tracker
    from .link import Link, Slot


class _Parcel:
    """What one call sends. Its node decides how long that lives."""

    def __init__(
        self, stage: StageId, slots: Iterable[Slot], offload: Offload | None
    ) -> None:
        self.stage, self.overlaps = stage, bool(offload and offload.overlaps)
        slots = list(dict.fromkeys(slots))
        sizes = tuple(slot.nbytes for slot in slots)
        most_bytes = sum(sizes)
        if offload is not None:
            is_small = most_bytes <= offload.kept_bytes
            most_bytes = 0 if is_small else int(SLACK * offload.call_bytes)
        chosen = choose_tensors(sizes, most_bytes) if most_bytes else ()
        self._slots = [weakref.ref(slots[index]) for index in chosen]

    def __iter__(self) -> Iterator[Slot]:
        return iter([slot for reference in self._slots if (slot := reference())])


def _keys(values: Iterable[Any]) -> set[int]:
    return {storage._cdata for storage in storages_of(values)}


class Offloader:
    """For one step."""

    def __init__(self, link: Link, log: CallLog, tracker: Tracker | None) -> None:
        self._link, self._log, self._tracker = link, log, tracker
        self._parcels: weakref.WeakKeyDictionary[Call, _Parcel] = (
            weakref.WeakKeyDictionary()
        )

    def _own_positions(self, stage: Stage, args: Sequence[Any]) -> list[int]:
        if stage.own_inputs:
            positions = stage.own_inputs.nbytes
        else:
            positions = self._tracker.made_in_step(args) if self._tracker else {}
        return [i for i in positions if self._link.can_hold(args[i])]

    def stand_ins(self, stage: Stage, args: Sequence[Any]) -> dict[int, Held]:
        """For the arguments of a call that will run again."""
        rerun: Any = stage.rerun
        return {
            i: self._link.hold(args[i], is_checked=i in rerun.checked)
            for i in self._own_positions(stage, args)
            if i not in rerun.copied
        }

    def hold_saved(
        self, stage: Stage, node: Any, args: Sequence[Any], outputs: Any
    ) -> list[Slot]:
        """
        Return the slots that are the call's to send. Its outputs get slots too, since the
        next call may send them.
        """
        others = _keys(args) - _keys(args[i] for i in self._own_positions(stage, args))
        returned, slots = _keys(tree_leaves(outputs)), []
        for tensor, saved in zip(node.saved_tensors, node._raw_saved_tensors):
            if not self._link.can_hold(tensor):
                continue
            if (key := tensor.untyped_storage()._cdata) not in others:
                held = self._link.hold(tensor)
                saved.register_hooks(lambda _, held=held: held, Held.__call__)
                slots += [] if key in returned else [held.slot]
        return slots

    def after_forward(
        self, call: Call, node: Any, slots: Iterable[Slot], offload: Offload | None
    ) -> None:
        """Without ``offload``, the call leaves as little on the device as it can."""
        earlier = [self._parcels[x] for x in self._log.pending if x in self._parcels]
        if offload and sum(x.stage == call.stage for x in earlier) >= offload.calls:
            slots = ()
        parcel = self._parcels[call] = _Parcel(call.stage, slots, offload)
        overlapping = [previous for previous in earlier[-1:] if previous.overlaps]
        for previous in overlapping:
            self._release(previous)
        for slot in parcel:
            slot.send()
        if not parcel.overlaps:
            self._release(parcel)

        def before_backward(_: Any) -> None:
            for own in (parcel, *overlapping):
                self._fetch(own)

        def after_backward(*_: Any) -> None:
            if keeps_graph():
                self._release(parcel)

        node.register_prehook(before_backward)
        node.register_hook(after_backward)

    def _release(self, parcel: _Parcel) -> None:
        for slot in parcel:
            if (storage := slot.release()) is not None and self._tracker:
                self._tracker.released(storage)

    def _fetch(self, parcel: _Parcel) -> None:
        tracker = self._tracker
        with tracker.saving_for(parcel.stage) if tracker else contextlib.nullcontext():
            for slot in parcel:
                slot.fetch()
