"""
CUDA's caching allocator with its default settings, without the memory.

A limit leaves to the allocator what it was seen to hold and not use, and so its plans
depend on how blocks are cut. The sizes are those of c10/cuda/CUDACachingAllocator.cpp.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch._dynamo.memory_limit.trace.allocator import Allocator, Statistics


if TYPE_CHECKING:
    from collections.abc import Hashable


_MIB = 2**20
_LEAST_BYTES = 512


def _rounded(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def _segment_bytes(nbytes: int) -> int:
    if nbytes < 10 * _MIB:
        return 2 * _MIB if nbytes <= _MIB else 20 * _MIB
    return _rounded(nbytes, 2 * _MIB)


@dataclasses.dataclass(order=True)
class Block:
    nbytes: int
    address: int
    # The free blocks of its stream and class of size, in order.
    pool: list[Block] = dataclasses.field(compare=False)
    is_free: bool = dataclasses.field(default=False, compare=False)
    # Its neighbours in its segment.
    before: Block | None = dataclasses.field(default=None, compare=False)
    after: Block | None = dataclasses.field(default=None, compare=False)

    def take(self) -> None:
        del self.pool[bisect.bisect_left(self.pool, self)]
        self.is_free = False

    def put_back(self) -> None:
        bisect.insort(self.pool, self)
        self.is_free = True

    def join(self, after: Block) -> None:
        self.nbytes, self.after = self.nbytes + after.nbytes, after.after
        if self.after:
            self.after.before = self


class Blocks(Allocator):
    def __init__(self, card_bytes: float = math.inf) -> None:
        super().__init__(torch.device("cpu"))
        # Where the real one would raise, this goes on.
        self.has_run_out, self._card_bytes = False, card_bytes
        # It gives back its free segments before it holds more.
        self._ceiling_bytes: float = math.inf
        self._pools: dict[Hashable, list[Block]] = defaultdict(list)
        self._allocated_bytes = self._reserved_bytes = self._end = self._retries = 0

    def allocate(self, nbytes: int, stream: Hashable) -> Block:
        nbytes = _rounded(nbytes, _LEAST_BYTES)
        pool = self._pools[stream, (is_small := nbytes <= _MIB)]
        if (index := bisect.bisect_left(pool, Block(nbytes, 0, pool))) < len(pool):
            (block := pool[index]).take()
        else:
            block = self._new_segment(_segment_bytes(nbytes), pool)
        if (left_bytes := block.nbytes - nbytes) > (0 if is_small else _MIB):
            rest = Block(
                left_bytes, block.address + nbytes, pool, True, block, block.after
            )
            if rest.after:
                rest.after.before = rest
            block.nbytes, block.after = nbytes, rest
            rest.put_back()
        self._allocated_bytes += block.nbytes
        return block

    def _new_segment(self, nbytes: int, pool: list[Block]) -> Block:
        if self._reserved_bytes + nbytes > min(self._ceiling_bytes, self._card_bytes):
            self.release_cache()
            self._retries += 1
            if self._reserved_bytes + nbytes > self._ceiling_bytes:
                self._ceiling_bytes = math.inf
        self._reserved_bytes += nbytes
        self.has_run_out |= self._reserved_bytes > self._card_bytes
        self._end += nbytes
        return Block(nbytes, self._end - nbytes, pool)

    def free(self, block: Block) -> None:
        self._allocated_bytes -= block.nbytes
        if (after := block.after) and after.is_free:
            after.take()
            block.join(after)
        if (before := block.before) and before.is_free:
            before.take()
            before.join(block)
            block = before
        block.put_back()

    def _free_segments(self) -> list[Block]:
        blocks = (block for pool in self._pools.values() for block in pool)
        return [block for block in blocks if not (block.before or block.after)]

    def ceiling(self, nbytes: int) -> None:
        self._ceiling_bytes = nbytes

    def release_cache(self) -> None:
        for block in self._free_segments():
            block.take()
            self._reserved_bytes -= block.nbytes

    def largest_free_segment_bytes(self) -> int:
        return max((block.nbytes for block in self._free_segments()), default=0)

    def statistics(self) -> Statistics:
        """It keeps no record, as the tracker sees every allocation."""
        return Statistics(
            self._allocated_bytes, 0, self._reserved_bytes, retries=self._retries
        )
