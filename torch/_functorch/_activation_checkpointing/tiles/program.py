"""
A joint graph as a program of steps, in an order that suits memory.

A *step* is a node that computes something. Its *results* are the node itself, or its
``getitem`` nodes. Views and arithmetic on sizes are *free*: they belong to whichever
step reads them, and are made again wherever that step goes.
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import TYPE_CHECKING

import torch
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet
from ..analysis.axis_rules import splits_of
from ..analysis.flops import is_costly
from ..analysis.ops import mutates, op_packet
from ..analysis.phases import closure
from ..analysis.sizes import bind_symbols, shape_of, Size, symbols_in
from ..analysis.values import (
    DECIDES,
    EARLY,
    is_pinned_to_forward,
    is_tensor,
    is_view,
    storage_bytes,
)
from ..safety.custom_ops import may_draw
from ..safety.recompute_rules import is_pure


if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Iterator

    from torch import fx
    from ..analysis.values import NodeInfo


aten = torch.ops.aten

# A part of backward with fewer steps is a weight's gradient or the like, not a branch.
_LARGE_PART = 8
# An ambient result is this many times the size of the results that it is made from, in
# at most so many steps.
_AMBIENT_GROWTH = 64
_AMBIENT_STEPS = 16


def is_traced_costly(step: fx.Node) -> bool:
    """Whether a step of forward is a costly one of the model, not an early gradient."""
    return is_costly(step) and EARLY not in step.meta


class Program:
    def __init__(self, graph: fx.Graph, node_info: NodeInfo) -> None:
        self.graph, self.node_info = graph, node_info
        # The steps that read a size which data decides, by its symbol.
        self.data_sizes = bind_symbols(filter(is_pinned_to_forward, graph.nodes))
        self.symbols = self.data_sizes | bind_symbols(node_info.inputs)
        self.free: OrderedSet[fx.Node] = OrderedSet()
        # Steps that keep their order among themselves, and those of them that run once.
        self.ordered: OrderedSet[fx.Node] = OrderedSet()
        self.impure: OrderedSet[fx.Node] = OrderedSet()
        # Steps of forward that cheaply make something wide out of little, such as an
        # attention mask. Each of its readers may have it made again.
        self.ambient: OrderedSet[fx.Node] = OrderedSet()
        # For each step that waits for its reader, the results that it keeps alive.
        self._waiting: dict[fx.Node, OrderedSet[fx.Node]] = {}
        self._rank: dict[fx.Node, int] = {}
        # By step, its results; and by result, its step.
        self.results: dict[fx.Node, list[fx.Node]] = {}
        self.step_of: dict[fx.Node, fx.Node] = {}
        # The results and inputs that a node reads, through free nodes.
        self.sources: dict[fx.Node, OrderedSet[fx.Node]] = {}
        self.nbytes: Callable[[fx.Node], int] = functools.cache(storage_bytes)
        self.splits = functools.cache(splits_of)

        for node in graph.nodes:
            self.sources[node] = OrderedSet(
                source
                for arg in node.all_input_nodes
                for source in (self.sources[arg] if arg in self.free else (arg,))
            )
            if self.data_sizes and is_tensor(node):
                # A loop may need the size, though the op does not take it.
                used = symbols_in(node.meta["val"])
                self.sources[node].update(
                    read
                    for symbol, read in self.data_sizes.items()
                    if symbol in used and read in self.results
                )
            if node.op == "call_function":
                self._classify(node)
            elif node.op == "get_attr":
                self.free.add(node)
        self.returned = self.sources[graph.output_node()]
        self.has_interleaved_parts = False
        self.forward = self._forward_order()
        self.backward = self._backward_order()

    def _classify(self, node: fx.Node) -> None:
        parent = node.args[0] if node.target is operator.getitem else None
        pure = is_pure(node)
        if parent in self.results:
            self.step_of[node] = parent  # type: ignore[assignment]
            self.results[parent].append(node)  # type: ignore[index]
        elif pure and (parent in self.free or is_view(node) or is_sym_node(node)):
            self.free.add(node)
        else:
            self.step_of[node] = node
            # A tuple is a result of its own, for the rare op that takes it whole.
            self.results[node] = [node]
            if not pure:
                self.impure.add(node)
            if not pure or may_draw(node):
                self.ordered.add(node)

    @functools.cached_property
    def convolved_shapes(self) -> OrderedSet[tuple[Size, ...]]:
        """The shapes of what 2-d convolutions read and write."""
        convolution = aten.convolution.default
        return OrderedSet(
            shape_of(tensor)
            for node in self.graph.find_nodes(op="call_function", target=convolution)
            for tensor in (node, *node.all_input_nodes)
            if is_tensor(tensor) and tensor.meta["val"].dim() == 4
        )

    def producers(self, node: fx.Node) -> list[fx.Node]:
        """The steps whose results ``node`` reads."""
        return [self.step_of[v] for v in self.sources[node] if v in self.step_of]

    def written_bytes(self, step: fx.Node) -> int:
        return sum(map(self.nbytes, self.results[step]))

    def on_demand(
        self, steps: Iterable[fx.Node], is_pending: Callable[[fx.Node], bool]
    ) -> list[fx.Node]:
        """``steps``, each after the makers of the pending results that it needs first."""
        order: OrderedSet[fx.Node] = OrderedSet()
        for step in steps:
            needed: OrderedSet[fx.Node] = OrderedSet()
            stack = [step]
            while stack:
                for value in self.sources[stack.pop()]:
                    maker = self.step_of.get(value)
                    if maker and maker not in order and maker not in needed:
                        if is_pending(value):
                            needed.add(maker)
                            stack.append(maker)
            order.update([*sorted(needed, key=self._rank.__getitem__), step])
        return list(order)

    def borrowing(
        self, steps: Iterable[fx.Node], borrowed: Container[fx.Node]
    ) -> list[fx.Node]:
        """``steps``, and each of ``borrowed`` before the first reader of any result."""
        return self.on_demand(steps, lambda value: self.step_of[value] in borrowed)

    def _forward_order(self) -> list[fx.Node]:
        """
        Depth first, so that one branch ends before the next starts. A result that is
        wider than what it is made from waits for its reader. Ambient steps are left out.
        """
        steps = [step for step in self.results if self.node_info.is_required_fw(step)]
        # None waits past a write to an input.
        early = list(itertools.takewhile(lambda step: not mutates(step), steps))
        readers: dict[fx.Node, list[fx.Node]] = {}
        for step in early:
            for maker in self.producers(step):
                readers.setdefault(maker, []).append(step)
        for step in early:
            if step in readers and step not in self.impure and self.splits(step):
                held = self.held_by(step, self._waiting)
                if self.written_bytes(step) > 2 * sum(map(self.nbytes, held)):
                    self._waiting[step] = held
        self._find_ambient(readers)
        order = self._depth_first(early, (s for s in early if s not in readers))
        order = self._depth_first(early, self._heads_last(order))
        steps[: len(early)] = self._depth_first(early, self._head_by_head(order))
        self._rank = {s: i for i, s in enumerate(OrderedSet([*steps, *self.results]))}
        prompt = (step for step in steps if step not in self._waiting)
        order = self.borrowing(prompt, self._waiting)
        return [step for step in order if step not in self.ambient]

    def _depth_first(
        self, steps: list[fx.Node], roots: Iterable[fx.Node]
    ) -> list[fx.Node]:
        before = {step: self.producers(step) for step in steps}
        for earlier, later in itertools.pairwise(
            filter(self.ordered.__contains__, steps)
        ):
            before[later].append(earlier)
        order: OrderedSet[fx.Node] = OrderedSet()
        stack = list(roots)[::-1]
        while stack:
            if pending := [step for step in before[stack[-1]] if step not in order]:
                stack += sorted(pending, reverse=True)
            else:
                order.add(stack.pop())
        return list(order)

    def _heads_last(self, steps: list[fx.Node]) -> list[fx.Node]:
        """Roots by which a student's logits do not live through the teacher's forward."""
        costly = list(filter(is_traced_costly, steps))
        inner = closure((m for s in costly for m in self.producers(s)), self.producers)
        tail = OrderedSet(
            step
            for step in costly
            if step not in inner
            and self.written_bytes(step)
            > 2 * sum(map(self.nbytes, self.held_by(step, ())))
        )
        end = 0
        for index, step in enumerate(steps):
            if not tail.isdisjoint(self.producers(step)):
                tail.add(step)
            elif is_costly(step) and step in inner:
                end = index + 1
        return [*(step for step in steps[:end] if step not in tail), *steps]

    def _head_by_head(self, steps: list[fx.Node]) -> Iterator[fx.Node]:
        """``steps``, and each head's early gradients also ahead of the next costly step."""
        head_of: dict[fx.Node, int] = {}
        gradients: dict[int, list[fx.Node]] = {}
        costly = list(filter(is_traced_costly, steps))
        number = {step: n for n, step in enumerate(costly, 1)}
        for step in steps:
            makers = (head_of[maker] for maker in self.producers(step))
            head_of[step] = head = number.get(step) or max(makers, default=0)
            if head and EARLY in step.meta:
                # A shared bias's gradient is a sum, which is not kept as it is.
                if step.meta[EARLY] or is_costly(step) or op_packet(step) is aten.sum:
                    gradients.setdefault(head, []).append(step)
        for step in steps:
            yield from gradients.get(number.get(step, 0) - 1, ())
            yield step

    def held_by(self, step: fx.Node, unrun: Container[fx.Node]) -> OrderedSet[fx.Node]:
        """The results that must exist for ``step``, if the ``unrun`` waiting steps do not."""
        return OrderedSet(
            held
            for value in self.sources[step]
            if (maker := self.step_of.get(value))
            for held in (self._waiting[maker] if maker in unrun else (value,))
        )

    def _find_ambient(self, readers: dict[fx.Node, list[fx.Node]]) -> None:
        chain: dict[fx.Node, int] = {}
        for step in self._waiting:
            makers = [m for m in self.producers(step) if m in self._waiting]
            chain[step] = 1 + sum(chain[maker] for maker in makers)
            if (
                chain[step] <= _AMBIENT_STEPS
                and not is_costly(step)
                and DECIDES not in step.meta
                and all(maker in self.ambient for maker in makers)
                and self.returned.isdisjoint(self.results[step])
            ):
                self.ambient.add(step)
        # What is only somewhat wider stays ambient if all that is made of it is.
        for step in reversed(list(self.ambient)):
            held_bytes = sum(map(self.nbytes, self._waiting[step]))
            if self.written_bytes(step) < _AMBIENT_GROWTH * held_bytes:
                if not all(reader in self.ambient for reader in readers[step]):
                    self.ambient.remove(step)

    def _backward_order(self) -> list[fx.Node]:
        """
        Backward's own steps, with work that is independent not interleaved.

        Once a step has run, the steps after it may fall into parts that share no
        result, as two encoders do after their loss. The parts then run one after the
        other, the smallest first: that is often a weight's gradient, which frees its
        operands. Steps that need no gradient, or only spread one, run on demand.
        """
        info = self.node_info
        steps = [
            step
            for step, results in self.results.items()
            if not info.is_required_fw(step)
            and (step in self.impure or any(map(self._is_gradient, results)))
            and not self._spreads_a_gradient(step)
        ]
        end = next((i for i, step in enumerate(steps) if mutates(step)), len(steps))
        after: dict[fx.Node, list[fx.Node]] = {step: [] for step in steps[:end]}
        last_ordered = None
        for step in after:
            for earlier in self._own_producers(step, after):
                after[earlier].append(step)
            if step in self.ordered:
                if last_ordered:
                    after[last_ordered].append(step)
                last_ordered = step

        # The elimination tree: a step's children head the parts that it joins.
        head: dict[fx.Node, fx.Node] = {}
        children: dict[fx.Node, OrderedSet[fx.Node]] = {}
        size: dict[fx.Node, int] = {}
        last: dict[fx.Node, fx.Node] = {}
        for step in reversed(after):
            children[step] = OrderedSet()
            for later in after[step]:
                while later is not step:
                    if later not in head:
                        children[step].add(later)
                    head[later], later = step, head.get(later, step)
            size[step] = 1 + sum(size[child] for child in children[step])
            last[step] = max((last[child] for child in children[step]), default=step)

        def largest_first(parts: Iterable[fx.Node]) -> list[fx.Node]:
            return sorted(parts, key=lambda part: (size[part], part), reverse=True)

        def overlap(parts: Iterable[fx.Node]) -> bool:
            large = sorted(part for part in parts if size[part] >= _LARGE_PART)
            return any(b < last[a] for a, b in itertools.pairwise(large))

        self.has_interleaved_parts = any(map(overlap, children.values()))
        order: list[fx.Node] = []
        stack = largest_first(step for step in after if step not in head)
        while stack:
            order.append(stack.pop())
            stack += largest_first(children[order[-1]])
        return order + steps[end:]

    def _spreads_a_gradient(self, step: fx.Node) -> bool:
        """Whether ``step`` cheaply makes a wide gradient of little, as a mean's does."""
        if step in self.impure or step in self.returned or is_costly(step):
            return False
        read_bytes = sum(map(self.nbytes, self.sources[step]))
        return self.nbytes(step) > _AMBIENT_GROWTH * read_bytes and bool(
            self.splits(step)
        )

    def _is_gradient(self, value: fx.Node) -> bool:
        return value in self.node_info.tangents_closure or value in self.returned

    def _own_producers(
        self, step: fx.Node, own: dict[fx.Node, list[fx.Node]]
    ) -> Iterable[fx.Node]:
        """The nearest of ``own`` that ``step`` depends on."""
        seen, stack = OrderedSet(self.producers(step)), self.producers(step)
        while stack:
            if (maker := stack.pop()) in own:
                yield maker
            elif not self.node_info.is_required_fw(maker):
                stack += (p for p in self.producers(maker) if p not in seen)
                seen.update(stack)
