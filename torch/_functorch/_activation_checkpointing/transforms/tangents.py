"""Which outputs of a graph may get no gradient, and which are expected to get none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch._functorch._aot_autograd.descriptors import TangentAOTInput
from ..analysis.phases import closure, results_of
from ..analysis.sizes import bind_symbols, symbols_in
from ..analysis.values import EXPECTED_ABSENT, is_tensor, storage_root


if TYPE_CHECKING:
    from torch import fx
    from ..analysis.values import NodeInfo


def mark_optional_tangents(joint_graph: fx.Graph, node_info: NodeInfo) -> None:
    """
    Have backward compiled for the tangents that it gets, if there is more than one.

    An output from which a scalar output is computed, as logits are beside their loss,
    is expected to get none. Plans do not count its tangent.
    """
    inputs = joint_graph.find_nodes(op="placeholder")
    tangents = [node for node in inputs if node in node_info.tangents_closure]
    descs = joint_graph.output_node().meta.get("desc") or ()
    outputs = dict(zip(descs, results_of(joint_graph)))
    known = bind_symbols(node_info.inputs).keys()
    if (
        len(tangents) < 2
        # A tensor subclass's tangent is taken apart before backward sees it.
        or not all(
            isinstance(desc := t.meta.get("desc"), TangentAOTInput)
            and desc.output in outputs
            and is_tensor(t)
            for t in tangents
        )
        # Zeros must be made where they cannot be left out.
        or not all(
            symbols_in(node.meta.get("val")) <= known
            for node in node_info.tangents_closure
        )
    ):
        return
    output_of = {t: outputs[t.meta["desc"].output] for t in tangents}
    losses = [output for t, output in output_of.items() if t.meta["val"].dim() == 0]
    behind_a_loss = closure(losses, lambda node: node.all_input_nodes)  # type: ignore[arg-type]
    for tangent, output in output_of.items():
        tangent.meta[EXPECTED_ABSENT] = (
            output not in losses and storage_root(output) in behind_a_loss  # type: ignore[arg-type]
        )
