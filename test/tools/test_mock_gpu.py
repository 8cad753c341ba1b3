# Owner(s): ["module: functorch"]

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from ac_common import has_values
from tool_fixtures import ROOT

import mock_gpu
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import sdpa_kernel, SDPBackend


GiB = 2**30


def launch(*args, **env):
    env = dict(os.environ, PYTHONPATH=str(ROOT / "tools"), **env)
    env.setdefault("MOCK_GPU_CACHE", str(ROOT / "build/mock-gpu"))
    command = [sys.executable, "-m", "mock_gpu", *args]
    return subprocess.run(command, env=env, capture_output=True, text=True)


class TestRefusals(unittest.TestCase):
    def assertRefused(self, result, words):
        self.assertEqual(result.returncode, 2)
        self.assertIn(words, result.stderr)
        self.assertNotIn("Traceback", result.stderr)

    def test_bad_arguments(self):
        for words, args in {
            "nothing to run": [],
            "no size like": ["--memory", "24", "-c", "pass"],
            "leaves nothing": ["--memory", "100MiB", "-c", "pass"],
            "no capability like": ["--capability", "75", "-c", "pass"],
            "invalid choice": ["--devices", "0", "-c", "pass"],
        }.items():
            with self.subTest(words):
                self.assertRefused(launch(*args), words)

    @unittest.skipIf(torch.version.cuda, "needs a CPU build")
    def test_a_cpu_build(self):
        self.assertRefused(launch("-c", "pass"), "is not a CUDA build")

    @unittest.skipUnless(torch.version.cuda, "needs a CUDA build")
    def test_no_compiler(self):
        with tempfile.TemporaryDirectory() as cache:
            result = launch("-c", "pass", CC="absent-cc", MOCK_GPU_CACHE=cache)
        self.assertRefused(result, "absent-cc is not installed")


@unittest.skipIf(has_values("cuda"), "runs under `make test-mock-gpu`")
class TestLauncher(unittest.TestCase):
    def output(self, *args, **env):
        result = launch(*args, **env)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout.split()

    def test_arguments_and_exit_status_are_the_scripts(self):
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "script.py")
            script.write_text("import sys; print(*sys.argv[1:]); sys.exit(7)")
            result = launch("--devices", "2", str(script), "--devices", "-m", "x")
        self.assertEqual((result.returncode, result.stdout), (7, "--devices -m x\n"))

    def test_made_up_timings_stay_out_of_the_users_caches(self):
        names = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        code = f"import os; print(*map(os.getenv, {names}))"
        found = self.output("-c", code, **dict.fromkeys(names, "/users"))
        self.assertEqual(len(found), 2)
        self.assertFalse([path for path in found if path.startswith("/users")])

    def test_expandable_segments_take_pages_as_they_grow(self):
        code = """if True:
            import torch
            for mib in (100, 300):
                torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
            free, total = torch.cuda.mem_get_info()
            print(torch.cuda.memory_reserved() >> 20, total - free >> 20)
        """
        setting = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
        self.assertEqual(self.output("-c", code, **setting), ["300", "900"])

    def test_options_describe_the_card(self):
        code = """if True:
            import mock_gpu, os, torch
            print(torch.cuda.device_count(), *torch.cuda.mem_get_info())
            x = torch.empty(1, 1, 64, 64, dtype=torch.half, device="cuda")
            x.requires_grad_()
            print(torch.nn.functional.scaled_dot_product_attention(x, x, x).grad_fn.name())
            before = mock_gpu.launches()
            torch.compile(lambda x: x.sin().cos())(x)
            print(mock_gpu.launches() - before, torch.cuda.get_device_name())
            print(*torch.cuda.get_device_capability())
            print(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30)
        """
        card = "--memory 3GiB --context 1GiB --devices 3 --attention flash"
        card += " --name X1 --host 900GiB --capability 8.6"
        attention = "ScaledDotProductFlashAttentionBackward0"
        self.assertEqual(
            self.output(*card.split(), "--skip-triton", "-c", code),
            f"3 {2 * GiB} {3 * GiB} {attention} 1 X1 8 6 900".split(),
        )


@unittest.skipIf(has_values("cuda"), "runs under `make test-mock-gpu`")
class TestCard(unittest.TestCase):
    def setUp(self):
        torch.cuda.empty_cache()
        self.addCleanup(torch.cuda.empty_cache)

    def test_each_device_holds_its_free_bytes_and_no_more(self):
        free = [torch.cuda.mem_get_info(index)[0] for index in (0, 1)]
        held = torch.empty(free[0] - GiB, dtype=torch.uint8, device="cuda:0")
        self.assertEqual(torch.cuda.mem_get_info(0)[0], GiB)
        self.assertEqual(torch.cuda.mem_get_info(1)[0], free[1])
        with self.assertRaisesRegex(torch.OutOfMemoryError, "CUDA out of memory"):
            torch.empty(2 * GiB, dtype=torch.uint8, device="cuda:0")
        other = torch.empty(2 * GiB, dtype=torch.uint8, device="cuda:1")
        self.assertNotIn(other.data_ptr() - held.data_ptr(), range(held.nbytes))
        del held
        torch.cuda.empty_cache()
        self.assertEqual(torch.cuda.mem_get_info(0)[0], free[0])

    def test_a_device_that_is_not_there_is_an_error(self):
        with self.assertRaisesRegex(RuntimeError, "invalid device ordinal"):
            torch.cuda.set_device(torch.cuda.device_count())

    def test_values_read_as_zero(self):
        host = torch.ones(2**23).pin_memory()
        self.assertTrue(host.is_pinned() and host.all())
        self.assertFalse(host.copy_(host.cuda()).any())
        self.assertEqual(torch.ones(3, device="cuda").sum().item(), 0)

    def test_atens_checks_apply(self):
        x = torch.ones(3, 4, device="cuda")
        with self.assertRaisesRegex(RuntimeError, "same device"):
            x + x.to("cuda:1")

    def test_the_profiler_sees_ops_and_allocations(self):
        with torch.profiler.profile(profile_memory=True) as profile:
            torch.empty(2**20, dtype=torch.uint8, device="cuda")
        sizes = {event.name: event.device_memory_usage for event in profile.events()}
        self.assertEqual(sizes["aten::empty"], 2**20)

    def test_cudnns_ops_allocate_their_results(self):
        model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16)).cuda()
        x = torch.ones(4, 8, 10, 10, device="cuda")
        x = x.to(memory_format=torch.channels_last).requires_grad_()
        y = model(x)
        self.assertEqual(y.shape, (4, 16, 8, 8))
        self.assertTrue(y.is_contiguous(memory_format=torch.channels_last))
        heads = y.contiguous().half()
        F.scaled_dot_product_attention(heads, heads, heads).sum().backward()
        self.assertEqual(x.grad.shape, x.shape)

    def test_cudnns_attention_takes_its_workspace_in_backward(self):
        # The queries take 256 MiB, so 512 in float32, and a float for each row takes 4.
        for key_heads, is_dense, expected_mib in (
            (32, True, 516),
            (32, False, 516 + 256),
            (8, True, 516 + 2 * 256),
        ):
            qkv = [
                torch.empty(1, n, 2**15, 128, dtype=torch.half, device="cuda")
                for n in (32, key_heads, key_heads)
            ]
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                y = F.scaled_dot_product_attention(
                    *(x.requires_grad_() for x in qkv), enable_gqa=True
                )
            gradient = y.detach() if is_dense else y.new_ones(()).expand_as(y)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated() + sum(x.nbytes for x in qkv)
            with torch.no_grad():  # Autograd's thread would free the results late.
                y.grad_fn(gradient)
            found = torch.cuda.max_memory_allocated() - before
            self.assertEqual(found >> 20, expected_mib)

    def test_atens_cublas_and_tritons_kernels_are_launched(self):
        x = torch.ones(64, 64, device="cuda")
        for function in (torch.sin, torch.mm, torch.compile(lambda x: x.sin().cos())):
            args = [x, x] if function is torch.mm else [x]
            function(*args)
            before = mock_gpu.launches()
            function(*args)
            self.assertEqual(mock_gpu.launches(), before + 1)


if __name__ == "__main__":
    unittest.main()
