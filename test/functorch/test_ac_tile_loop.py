# Owner(s): ["module: functorch"]
from unittest import mock

import torch
from torch._higher_order_ops.tile_loop import Port, run_tiles, tile_loop
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


ROWS = Port("tiled", (0, 1))
SUM = Port("sum", (0,))


@instantiate_parametrized_tests
class TestTileLoop(TestCase):
    @parametrize("length", [2, 4, 8, 11])
    def test_one_size_of_tile_serves_any_length(self, length):
        def body(args):
            tile, scale, is_real = args
            self.assertEqual(tile.shape, (4, 3))
            real = tile * is_real[:, None]
            return scale * tile, real.sum(0), real.mean(0)

        x = torch.randn(length, 3)
        writes = ROWS, SUM, Port("mean", (0,))
        results = run_tiles(body, length, 4, True, (ROWS, None), writes, (x, 2))
        self.assertEqual(results, [2 * x, x.sum(0), x.mean(0)])

    def test_axis_may_be_the_middle_factor_of_a_dim(self):
        x, port = torch.arange(30).view(30, 1), Port("tiled", (0, 1), 0, 3, -1)
        tiles = []

        def body(args):
            tiles.append(args[0].flatten().tolist())
            return args

        self.assertEqual(run_tiles(body, 5, 2, False, [port], [port], [x]), [x])
        self.assertEqual(tiles[0], [0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 23])
        self.assertEqual(tiles[2], [8, 9, 8, 9, 18, 19, 18, 19, 28, 29, 28, 29])

    @parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
    def test_tiles_have_the_strides_of_their_port(self, memory_format):
        x = torch.randn(3, 4, 5, 6).contiguous(memory_format=memory_format)
        port = Port("tiled", (0, 2, 3, 1))

        def body(args):
            self.assertEqual(args[0].stride(), (120, 1, 24, 4))
            return args

        (result,) = run_tiles(body, 3, 1, False, [port], [port], [x])
        self.assertEqual(result, x)
        self.assertEqual(result.stride(), (120, 1, 24, 4))

    @parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_sums_are_rounded_once(self, dtype):
        x = torch.ones(4096, 1, dtype=dtype)
        (total,) = run_tiles(
            lambda a: [a[0].sum(0)], 4096, 1, False, [ROWS], [SUM], [x]
        )
        self.assertEqual(total, torch.tensor([4096], dtype=dtype), atol=0, rtol=0)

    def test_offsets_count_from_each_tiles_start(self):
        seen = []

        def body(args):
            seen.append(args[1].tolist())
            return args[:1]

        ends, reads = torch.tensor([0, 3, 3, 9, 10]), (ROWS, Port("offsets", (0,)))
        run_tiles(body, 10, 4, False, reads, [ROWS], [torch.ones(10, 1), ends])
        self.assertEqual(seen, [[0, 3, 3, 4, 4], [0, 0, 0, 4, 4], [0, 0, 0, 1, 4]])

    def test_no_rows_give_what_the_whole_ops_do(self):
        x, writes = torch.ones(0, 3), (ROWS, SUM, Port("mean", (0,)))
        expected = [x, x.sum(0), x.mean(0)]
        types = [(y.shape, y.dtype, y.device) for y in expected]
        results = run_tiles(self.fail, 0, 4, True, [ROWS], writes, [x], types)
        self.assertEqual(results, expected)

    def test_global_module_hooks_do_not_see_the_body(self):
        body, x = torch.fx.symbolic_trace(lambda x: [-x]), torch.randn(4, 1)
        with register_module_forward_pre_hook(hook := mock.Mock(return_value=None)):
            self.assertEqual(tile_loop(body, 4, 2, False, [ROWS], [ROWS], [x]), [-x])
        hook.assert_not_called()

    def test_operands_are_not_written_to(self):
        x, whole = torch.ones(4, 1), torch.ones(1)
        reads = ROWS, Port("same", (0,))
        (total,) = run_tiles(lambda a: a[1:], 4, 1, False, reads, [SUM], [x, whole])
        self.assertEqual((total.item(), whole.item()), (4, 1))


if __name__ == "__main__":
    run_tests()
