"""Lowers ``tile_loop``: its body is compiled once, and a Python loop calls it."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from torch._higher_order_ops.tile_loop import Port, tile_loop
from torch._inductor import config, fx_utils, ir
from torch._inductor.activation_memory import TILE_SETTINGS_ON_GPU
from torch._inductor.lowering import register_lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V


if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen


def _register_with_fake_tensor_updater() -> None:
    """
    From 2.13 it lists the ops with subgraphs. A loop's ports fix the layouts at its edge,
    so no change crosses it. A needless update would renumber the sizes that data decides.
    """
    if others := getattr(fx_utils, "_extract_subgraphs_and_args", None):

        def extract(node: torch.fx.Node, valid: Any, *args: Any, **kwargs: Any) -> Any:
            if node.target is tile_loop:
                return iter(())
            return others(node, valid, *args, **kwargs)

        fx_utils._extract_subgraphs_and_args = extract  # type: ignore[attr-defined]


_register_with_fake_tensor_updater()


class TileLoop(ir.InvokeSubgraph):
    """Takes its operands in any layout: the loop gives each tile the body's."""

    def __init__(
        self,
        body: ir.Subgraph,
        length: ir.IRNode,
        settings: Sequence[Any],
        operands: Sequence[ir.IRNode],
        device: torch.device,
        may_be_empty: bool,
    ) -> None:
        super().__init__(body, [length, *operands], ir.MultiOutputLayout(device=device))
        self.settings, self.may_be_empty = settings, may_be_empty

    def codegen(self, wrapper: PythonWrapperCodegen) -> None:
        body: Any = self.subgraph
        inputs: Any = self.inputs
        length, *operands = (operand.codegen_reference() for operand in inputs)
        wrapper.codegen_subgraph_common(body)
        wrapper.pop_codegened_graph()
        wrapper.add_import_once(
            "from torch._higher_order_ops.tile_loop import run_tiles"
        )
        settings = ", ".join(map(repr, self.settings))
        args = f"{body.graph.name}, {length}, {settings}, [{', '.join(operands)}]"
        if self.may_be_empty:
            outputs: Any = self.outputs
            results = (
                f"({wrapper.codegen_shape_tuple(x.get_size())}, {x.get_dtype()}, "
                f"torch.{x.get_device()!r})"
                for x in outputs
            )
            args += f", [{', '.join(results)}]"
        wrapper.writeline(f"{self.get_name()} = run_tiles({args})")


def _lower_body(body: ir.Subgraph, device: torch.device) -> None:
    inputs = body.graph_module.graph.find_nodes(op="placeholder")
    examples = [node.meta["val"] for node in inputs]
    body.graph = V.graph.make_subgraph(body.graph_module, examples, body.name)
    # Those are positions among the inputs of the graph around it.
    body.graph.bw_donated_idxs = None
    settings = {} if device.type == "cpu" else TILE_SETTINGS_ON_GPU
    with V.set_graph_handler(body.graph), config.patch(settings):
        body.graph.run(*examples)


def _strides(size: Sequence[Any], port: Port) -> list[Any]:
    return ir.FlexibleLayout.fill_ordered(size, port.order[::-1])


def _layout(result: torch.Tensor, port: Port) -> ir.FixedLayout:
    size = convert_shape_to_inductor(result.shape)
    return ir.FixedLayout(result.device, result.dtype, size, _strides(size, port))


def _realize(operand: Any, read: Sequence[Any] | None) -> ir.IRNode:
    """Where its layout is still open, give it the body's, or the loop would copy it."""
    realized = TileLoop.realize_input(operand)
    if read and isinstance(realized, ir.StorageBox):
        if isinstance(realized.get_layout(), ir.FlexibleLayout):
            strides = _strides(realized.get_size(), Port(*read))
            realized.freeze_layout_with_exact_strides(strides)
    return realized


@register_lowering(tile_loop, type_promotion_kind=None)
def _lower_tile_loop(
    body: ir.Subgraph,
    length: Any,
    size: int,
    takes_mask: bool,
    reads: Sequence[Any],
    writes: Sequence[Any],
    operands: Sequence[Any],
    results: Sequence[Any] = (),
) -> list[Any]:
    values = V.graph.current_node.meta["val"]
    if body.graph is None:
        _lower_body(body, values[0].device)
    loop = TileLoop(
        body,
        TileLoop.realize_input(length),
        (size, takes_mask, reads, writes),
        [_realize(operand, read) for operand, read in zip(operands, reads)],
        values[0].device,
        may_be_empty=bool(results),
    )
    loop.outputs = [
        ir.MultiOutput(_layout(value, Port(*port)), loop, [(list, index)])
        for index, (value, port) in enumerate(zip(values, writes))
    ]
    return [ir.TensorBox.create(output) for output in loop.outputs]
