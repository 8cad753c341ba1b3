# Owner(s): ["module: functorch"]

import contextlib
import dataclasses
import gc
import http.server
import io
import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import huggingface_hub
import transformers
from ac_common_limit import MemoryLimitTestCase

import torch
from torch._functorch._activation_checkpointing.cards import CARDS
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
    TestCase,
)
from torch_knapsack import cli
from torch_knapsack.estimate import estimate, EstimateError, training
from torch_knapsack.estimate.cards import find_card
from torch_knapsack.estimate.search import largest


GIB = 2**30

USER_MODULE = """
import torch
import torch.nn.functional as F
from torch import nn

def make_step():
    labels = torch.randint(10, (8,), device="cuda")
    model = nn.Sequential(nn.Linear(4096, 4096), nn.Tanh(), nn.Linear(4096, 10)).cuda()
    return model, torch.randn(8, 4096).cuda(), lambda x: F.cross_entropy(x, labels)

def sized(batch_size=3, seq_len=5):
    return nn.Linear(64, 64), torch.randn(seq_len, batch_size, 64), torch.sum

class Branches(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return x if x.sum() > 0 else -x

def branches():
    return Branches(64, 64), torch.randn(64, 64), torch.sum

def no_loss():
    return nn.Linear(4, 4), torch.randn(2, 4)

def deep():
    layers = (nn.Sequential(nn.Linear(1, 1, False)) for _ in range(1025))
    return nn.Sequential(*layers), torch.ones(1)

def raises():
    raise KeyError("no weights")
"""


def save_llama(folder, width=1024, layers=2, **settings):
    transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        vocab_size=8192,
        **settings,
    ).save_pretrained(folder)


@instantiate_parametrized_tests
class TestCards(TestCase):
    @parametrize(
        "name,spellings",
        [
            ("NVIDIA H100 80GB HBM3", "h100, H-100 ,H100 SXM5,nvidia-h100-80gb"),
            ("NVIDIA H100 PCIe", "h100 pcie,H100-PCI-E"),
            ("NVIDIA GeForce RTX 4090", "RTX 4090,4090,rtx4090,4090 24GB"),
            ("NVIDIA A100-SXM4-80GB", "A100-80GB,a100_80gb,A10080GB,A100 80 GB"),
            ("NVIDIA A100-SXM4-40GB", "A100 40G,a100-40"),
            ("NVIDIA L4", "l4"),
            ("Tesla T4", "t4"),
            ("Tesla V100-SXM2-32GB", "V100 32GB,v100-32g,V100-SXM2-32GB"),
            ("NVIDIA A10", "a10,A-10"),
            ("NVIDIA A40", "a40"),
            ("NVIDIA L40", "l40"),
            ("NVIDIA RTX A6000", "A6000,rtx-a6000"),
            ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada,6000ada"),
            (
                "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
                "RTX PRO 6000,pro6000",
            ),
            ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx pro 6000 server"),
            ("NVIDIA H20", "h20"),
            ("NVIDIA H800", "h800,H800-80GB"),
            ("NVIDIA GH200 480GB", "gh200,GH-200,GH200 96GB"),
            ("NVIDIA B300 SXM6 AC", "b300"),
            ("NVIDIA GeForce RTX 3060", "3060,RTX 3060 12GB"),
            ("NVIDIA GeForce RTX 4060 Ti 16GB", "4060ti 16gb,RTX 4060 Ti 16G"),
            ("NVIDIA GeForce RTX 5060 Ti 8GB", "5060 Ti 8GB,rtx5060ti-8g"),
            ("NVIDIA GeForce RTX 4070", "4070"),
            ("NVIDIA GeForce RTX 4080", "rtx 4080"),
            ("NVIDIA GeForce RTX 5080", "5080"),
        ],
        name_fn=lambda name, _: "_".join(name.replace("-", " ").split()),
    )
    def test_name_is_found_however_it_is_spelt(self, name, spellings):
        for spelling in (name, *spellings.split(",")):
            self.assertEqual(find_card(spelling).name, name)

    def test_size_is_the_cards_total(self):
        for size in ("24GiB", " 24 gib", "24g", "24 G", 24 * GIB):
            self.assertEqual(find_card(size).total_bytes, 24 * GIB)
        likes = [find_card(size).like for size in ("24g", "80g")]
        self.assertEqual(likes, ["NVIDIA GeForce RTX 4090", "NVIDIA H100 80GB HBM3"])

    def test_every_card_is_found_by_its_own_name(self):
        for name, card in CARDS.items():
            size = " 16GB" if name.endswith("Ti") else ""
            self.assertEqual(find_card(name + size).card, card)

    def test_ambiguous_name_lists_its_cards_and_an_unknown_one_all(self):
        with self.assertRaisesRegex(EstimateError, "several") as caught:
            find_card("A100")
        self.assertEqual(str(caught.exception).count("\n  NVIDIA A100"), 4)
        self.assertNotIn("H100", str(caught.exception))
        for name in ("V100", "RTX 4060 Ti"):
            self.assertRaisesRegex(EstimateError, "several", find_card, name)
        # The first four are other cards than those of nearly their name.
        for name in ("4060 8GB", "4070 Ti", "RTX 6000", "3060 8GB", "", "0GB", 24):
            self.assertRaisesRegex(EstimateError, r"\n  NVIDIA L4 ", find_card, name)


@instantiate_parametrized_tests
class TestLargest(TestCase):
    @parametrize(
        "bytes_at",
        [
            subtest(lambda n: 500 + n, name="linear"),
            subtest(lambda n: max(900, 400 + 3 * n), name="flat_at_first"),
            subtest(lambda n: 100 + n * n // 64, name="square"),
            subtest(lambda n: 300 * n, name="few"),
            subtest(lambda n: 1001, name="none"),
            subtest(lambda n: 5, name="all"),
        ],
    )
    @parametrize("first", [1, 32, 4000])
    def test_finds_nearly_the_largest_in_few_trials(self, bytes_at, first):
        trial = mock.Mock(side_effect=bytes_at)
        best = max((n for n in range(1, 2049) if bytes_at(n) <= 1000), default=0)
        self.assertTrue(best / 1.04 <= largest(trial, 1000, first, 2048) <= best)
        self.assertLessEqual(trial.call_count, 12)


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_gated = "gated" in self.path
        self.send_response(403 if is_gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


class InAFolder(MemoryLimitTestCase):
    def setUp(self):
        super().setUp()
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        stack.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        stack.callback(sys.modules.pop, "mine", None)
        Path("mine.py").write_text(USER_MODULE)
        save_llama("llama")

    def main(self, arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = cli.main(["estimate", *shlex.split(arguments)])
        return code, out.getvalue(), err.getvalue()


@instantiate_parametrized_tests
class TestEstimate(InAFolder):
    def test_answer_comes_first_and_then_the_table_and_the_rivals(self):
        code, out, _ = self.main("llama --card 8g --batch-size 32 --seq-len 2k")
        self.assertEqual(code, 0)
        self.assertRegex(
            out,
            r"^Fits: \d\.\d GiB under a limit of 7\.2 GiB, .* slowdown of \d+%\.\n"
            r"llama: 32 x 2048 tokens, bfloat16, adamw, compiled by layer\.\n"
            r"A step takes [\d.]+ m?s, for [\d,]+ tokens/s\. Such times have been off .*\n"
            r"A size is no card, so the times are those of .* 4060 Ti 8GB\.\n"
            r"TRL loads a model that is given by name in float32, which adds 288\.0 MiB.*\n\n"
            r"MemoryLimit on 8\.0 GiB .*\nlimit (.*\n)+"
            r"  weights +72\.0 MiB\n  optimizer state +144\.0 MiB\n(.*\n)+"
            r"LlamaDecoderLayer\.forward \[\d+/0\] +2 (.*\n)+"
            r"  with nothing done +1\d\.\d GiB .* Trainer's default\n"
            r"  with checkpointing +\d\.\d GiB .*\n"
            r"  with the expert +\d\.\d GiB .* TRL's default\n"
            r"  with the compiled expert +\d\.\d GiB .*\n"
            r"under the limit .*\nThat is 1\.\d\d times the speed of the compiled expert\.\n"
            r"\nimport torch, transformers\n(.*\n)+ +optimizer\.zero_grad\(\)\n$",
        )

    @slowTest
    def test_batch_size_is_found_for_a_function_that_takes_none(self):
        code, out, err = self.main(
            "mine:make_step --card 2GiB --find batch_size --json"
        )
        answer = json.loads(out)
        self.assertEqual((code, answer["fits"], answer["seq_len"]), (0, True, None))
        self.assertEqual(answer["limit_bytes"], int(0.9 * 2 * GIB))
        sizes = [answer[f"{name}_bytes"] for name in ("lowest", "peak", "limit")]
        self.assertEqual(sizes, sorted(sizes))
        self.assertIn(f"--batch-size {answer['batch_size']}: fits\n", err)

        rows = answer["batch_size"] * 115 // 200 * 2
        code, out, _ = self.main(f"mine:make_step --card 2GiB --batch-size {rows}")
        self.assertEqual((code, "on cpu" in out), (1, False))
        self.assertRegex(
            out,
            r"^Does not fit(.*\n)+it would fit with .*\n(.*the same\n)*"
            rf"  --batch-size {rows // 2} --accumulate 2 ",
        )

    def test_function_is_given_the_sizes_that_it_takes(self):
        small = estimate("mine:sized", "L4")
        large = estimate("mine:sized", "L4", seq_len=2**20, dtype="bf16")
        self.assertEqual((small.batch_size, small.seq_len), (3, 5))
        input_bytes = 3 * 2**20 * 64 * 2
        self.assertTrue(2 <= large.rivals["nothing"].peak_bytes / input_bytes < 4)
        self.assertIsNone(large.rivals["expert"])

    def test_real_model_and_generator_are_left_as_they_were(self):
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.randn(4, 8)
        before, state = model[0].weight.clone(), torch.get_rng_state()
        estimate(lambda: (model, x, torch.sum), "L4", lora=2, dtype="bfloat16")
        self.assertIs(type(model[0]), torch.nn.Linear)
        self.assertEqual(model[0].weight, before)
        self.assertTrue(model[0].weight.requires_grad and model[0].weight.grad is None)
        self.assertEqual(torch.get_rng_state(), state)

    @parametrize(
        "options,weights,state",
        [
            subtest(({"optimizer": "sgd"}, 64, 0), name="sgd"),
            subtest(({"optimizer": "adamw_8bit"}, 64, 32), name="8bit"),
            subtest(({"dtype": "bfloat16", "accumulate": 8}, 32, 64), name="dtype"),
            subtest(({"lora": 32, "lora_modules": ["0"]}, 65, 2), name="lora"),
            subtest(({"lora": 32, "load_in_4bit": True}, 9, 3), name="4bit"),
            subtest(({"cards": 4}, 16, 32), name="cards"),
        ],
    )
    def test_options_set_weights_and_state(self, options, weights, state):
        table = estimate("mine:make_step", "L4", **options).table
        self.assertRegex(table, rf"optimizer state +({state}\.\d MiB|{state} B)")
        if "cards" not in options:  # The peak has gathered weights too.
            self.assertRegex(table, rf"weights +{weights}\.\d MiB")
        self.assertFalse(torch.distributed.is_initialized())

    def test_limit_above_the_card_is_lowered(self):
        answer = estimate("mine:sized", "L4", limit="24GiB")
        self.assertEqual(answer.limit_bytes, 22 * GIB - 600 * 2**20)
        self.assertIn("lowered", str(answer))

    @slowTest
    def test_state_on_the_host_fits_and_leaves_the_rivals_as_they_are(self):
        save_llama("llama", 2048, layers=16)  # Its weights alone take 1.1 GiB.
        without, answer = (estimate("llama", "1.5GiB", host=x) for x in (None, "8GiB"))
        self.assertEqual((without.fits, answer.fits), (False, True))
        self.assertRegex(answer.table, "(?s)weights on the host.*state on the host")
        self.assertEqual(answer.rivals, without.rivals)
        self.assertFalse(estimate("llama", "1.5GiB", host="2GiB").fits)

    @slowTest
    def test_search_for_a_tiny_model_ends(self):
        save_llama("llama", width=128, layers=1)
        answer = estimate("llama", "1024GiB", find="batch-size")
        self.assertEqual(answer.batch_size * answer.seq_len, 2**23)
        self.assertIn("no further", str(answer))

    @slowTest
    def test_longest_sequence_ends_at_the_models_positions(self):
        answer = estimate("llama", "H100", find="seq-len")
        self.assertEqual(answer.seq_len, 2048)
        self.assertIn("no more positions", str(answer))

    @slowTest
    @parametrize("kind", ["bart", "bert", "dinov2", "gemma3_text", "mixtral", "resnet"])
    def test_default_configuration_is_estimated(self, kind):
        transformers.AutoConfig.for_model(kind).save_pretrained(kind)
        answer = estimate(kind, "1024GiB", batch_size=8)
        costs = answer.rivals
        self.assertTrue(answer.fits)
        self.assertLessEqual(
            costs["checkpointing"].peak_bytes, costs["nothing"].peak_bytes
        )
        self.assertGreater(costs["checkpointing"].seconds, costs["nothing"].seconds)

    def test_plot_has_a_falling_curve_the_card_and_the_rivals(self):
        from torch_knapsack.estimate import plot

        with mock.patch.object(plot, "draw", wraps=plot.draw) as draw:
            answer = estimate("mine:make_step", "L4", batch_size=2**17, plot="a.svg")
        self.assertIn("<svg", Path("a.svg").read_text())
        lines = {x.get_label(): x for x in plot.draw(*draw.call_args[0]).axes[0].lines}
        self.assertEqual(lines["NVIDIA L4"].get_xdata()[0], 22)
        peak_bytes, seconds = dataclasses.astuple(answer.rivals["nothing"])
        self.assertEqual(
            lines["nothing, eager"].get_xydata().tolist(), [[peak_bytes / GIB, seconds]]
        )
        times = list(lines["MemoryLimit"].get_ydata())
        self.assertGreater(len(times), 1)
        self.assertEqual(times, sorted(times, reverse=True))

    @parametrize(
        "arguments,message",
        [
            subtest(case, name=str(number))
            for number, case in enumerate(
                [
                    ("llama --seq-len 2049", "beyond the 2048 positions of llama"),
                    ("llama --batch-size 0", "--batch-size: 0 is not a positive"),
                    ("llama --batch-size 1.5", "--batch-size: 1.5 is not a positive"),
                    ("llama --seq-len -8", "--seq-len: -8 is not a positive"),
                    ("llama --batch-size 8,192", "8,192 x 2,048 has 16,777,216 tokens"),
                    (
                        "mine:sized --seq-len 4m",
                        "the most that is estimated on one card",
                    ),
                    ("llama --cards 1m", "more than the 16,384"),
                    ("llama --optimizer adam", "none of adamw, adamw_torch_fused,"),
                    ("llama --cards 2 --optimizer adamw_8bit", "--cards does not work"),
                    ("llama --images 1", "--images: llama reads no images"),
                    ("llama --image-size big", "is not like 1024 or 1280x720"),
                    ("mine:deep", "the depth of mine:deep is 1,025"),
                    ("llama --limit 0.9", 'or "90%" for a share of the card'),
                    ("llama --host 50%", "--host: give a size"),
                    ("llama --dtype int8", "none of bfloat16, float16, float32"),
                    ("llama --find layers", "none of batch-size, seq-len"),
                    ("llama --load-in-4bit", "needs --lora"),
                    ("llama --lora 8 --lora-modules w9", "w9"),
                    ("llama --cards 2 --compile whole", "--cards does not work"),
                    ("llama --plot a.txt", "must end in .png"),
                    ("./absent", "there is no folder ./absent"),
                    (".", "has no config.json"),
                    ("mine.py", "as in mine:make_step"),
                    ("mine:absent", "has no function absent"),
                    ("mine:raises", "KeyError: 'no weights'"),
                    ("mine:no_loss", "not one number"),
                    ("mine:branches", "return x if x.sum() > 0 else -x"),
                    ("mine:make_step --find seq-len", "cannot tell what the seq_len"),
                ]
            )
        ],
    )
    def test_bad_input_is_named_with_status_2(self, arguments, message):
        code, out, err = self.main(f"{arguments} --card L4")
        self.assertEqual((code, out), (2, ""))
        self.assertIn(message, err)

    @parametrize(
        "text,message",
        [
            subtest(case, name=str(number))
            for number, case in enumerate(
                [
                    (
                        '{"model_type": "llama",\n}',
                        "JSONDecodeError: .* line \\d column",
                    ),
                    ("\ufeff{}", "UTF-8 BOM"),
                    ("[]", "holds no JSON object"),
                    (
                        '{"model_type": "llama", "num_hidden_layers": -1}',
                        "is -1. .* 1 to 1,024",
                    ),
                    ('{"model_type": "gpt2", "n_layer": 0}', "n_layer in .* is 0"),
                    ('{"text_config": {"num_hidden_layers": 10000}}', "is 10,000"),
                    (
                        '{"model_type": "llama", "hidden_size": "wide"}',
                        "(?s)hidden_size.*str",
                    ),
                    ('{"model_type": "llama", "hidden_size": 100}', "(?s)100.*32"),
                    ('{"model_type": "nonesuch"}', "(?s)nonesuch.*pip install"),
                ]
            )
        ],
    )
    def test_a_configuration_that_cannot_be_read_gets_its_cause(self, text, message):
        Path("llama/config.json").write_text(text, encoding="utf-8")
        self.assertRaisesRegex(EstimateError, message, estimate, "llama", "L4")

    @slowTest
    def test_the_same_question_gets_the_same_answer(self):
        save_llama("llama", layers=6)
        options = "llama --card 2g --batch-size 8 --host 1g --json"
        answers = {self.main(options)[1] for _ in range(2)}
        for seed in "123":
            command = [
                sys.executable,
                "-m",
                "torch_knapsack",
                "estimate",
                *options.split(),
            ]
            environment = {**os.environ, "PYTHONHASHSEED": seed}
            answers.add(subprocess.check_output(command, env=environment, text=True))
        self.assertEqual(len(answers), 1)

    def test_a_function_that_builds_without_end_is_stopped(self):
        def endless():
            return [torch.nn.Linear(1, 1) for _ in itertools.count()]

        with mock.patch.object(training, "_MOST_WEIGHTS", 100):
            self.assertRaisesRegex(
                EstimateError, "over 100 tensors", estimate, endless, "L4"
            )

    def test_the_collector_is_left_as_it_was(self):
        self.assertRaises(EstimateError, estimate, "mine:no_loss", "L4")
        self.assertEqual((gc.isenabled(), gc.get_freeze_count()), (True, 0))

    def test_bfloat16_on_a_t4_is_refused_with_the_option_to_change(self):
        for options, advice in {
            "": "--dtype float16",
            "--dtype float32 --autocast": "--autocast float16",
        }.items():
            code, _, err = self.main(f"llama --card T4 {options}")
            self.assertEqual(code, 2)
            self.assertRegex(err, f"bfloat16 on the Tesla T4.*{advice}")

    def test_gated_and_missing_models_are_told_apart(self):
        server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
        threading.Thread(target=server.serve_forever).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        url = "http://127.0.0.1:%d/{repo_id}/{revision}/{filename}" % server.server_port  # noqa: UP031
        with mock.patch.multiple(
            huggingface_hub.constants,
            HUGGINGFACE_CO_URL_TEMPLATE=url,
            HF_HUB_OFFLINE=False,
        ):
            for name, message in ("a/gated", "is gated"), ("a/b", "no such model"):
                self.assertRaisesRegex(EstimateError, message, estimate, name, "L4")

    def test_code_of_a_repository_is_not_run_unless_asked(self):
        config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
        Path("llama/config.json").write_text(json.dumps(config))
        Path("llama/own.py").write_text("raise OSError('it has run')")
        with mock.patch("builtins.input", return_value="y"):
            self.assertIn("--trust-remote-code", self.main("llama --card L4")[2])
        with mock.patch(
            "transformers.dynamic_module_utils.HF_MODULES_CACHE", os.getcwd()
        ):
            _, _, err = self.main("llama --card L4 --trust-remote-code")
        self.assertIn("it has run", err)


if __name__ == "__main__":
    run_tests()
