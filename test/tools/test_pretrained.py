# Owner(s): ["module: functorch"]
"""Real jobs on pretrained models, which are downloaded."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import transformers
from activation_benchmark.total import total_peak

import torch
import torch.nn.functional as F
from torch.testing._internal.common_utils import run_tests, slowTest, TestCase
from torch.utils.memory_limit import MemoryLimit


MiB = 2**20
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def contrast(embeddings):
    queries, keys = F.normalize(torch.cat(embeddings), dim=-1).chunk(2)
    return F.cross_entropy(20 * queries @ keys.T, torch.arange(len(queries)))


class TestPretrained(TestCase):
    @slowTest
    def test_a_gradient_cache_has_the_gradients_of_one_pass(self):
        gc.freeze()
        self.addCleanup(gc.unfreeze)
        tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
        model = transformers.AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)
        model.train()
        texts = [topics[name] for name in sorted(topics)][:32]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=128, return_tensors="pt"
        )
        chunks = [*zip(*(batch[x].chunk(4) for x in ("input_ids", "attention_mask")))]
        chunks = [[x.clone() for x in chunk] for chunk in chunks]

        @torch.compile
        def embed(ids, mask):
            hidden = model(ids, mask).last_hidden_state
            return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

        def take_gradients():
            found = torch.cat([x.grad.flatten() for x in model.parameters()])
            model.zero_grad()
            return found

        def cached_step():
            states, embeddings = [], []
            for chunk in chunks:
                states.append(torch.get_rng_state())
                with torch.no_grad():
                    embeddings.append(embed(*chunk).requires_grad_())
            contrast(embeddings).backward()
            for chunk, state, cached in zip(chunks, states, embeddings):
                torch.set_rng_state(state)
                embed(*chunk).backward(cached.grad)

        limit, peaks, errors = MemoryLimit(280 * MiB), [], []
        for seed in range(4):
            torch.manual_seed(seed)
            with total_peak(peaks), limit:
                cached_step()
            found = take_gradients()
            torch.manual_seed(seed)
            contrast([embed(*chunk) for chunk in chunks]).backward()
            expected = take_gradients()
            errors.append(float((found - expected).norm() / expected.norm()))
            del found, expected
        print(limit, [peak / MiB for peak in peaks], errors, sep="\n")
        self.assertLess(max(errors), 1e-4)
        self.assertLessEqual(max(peaks), 280 * MiB)
        self.assertGreater(limit.recomputed_share, 0)

    @slowTest
    def test_two_ranks_evaluate_and_resume_with_the_losses_they_have_without(self):
        def logs(name, *options):
            job = Path(__file__).with_name("trainer_job.py")
            torchrun = "torch.distributed.run", "--nproc-per-node=2", "--standalone"
            subprocess.run(
                [sys.executable, "-m", *torchrun, "--local-addr=127.0.0.1", job]
                + [DECODER, folder / name, *options],
                env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
                check=True,
            )
            return json.loads((folder / name / "logs.json").read_text())

        def losses(history):
            return [
                x[key] for x in history for key in ("loss", "eval_loss") if key in x
            ]

        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            limited = "--limit=2.9GiB", "--backend=aot_eager"
            expected, first = logs("plain"), logs("limited", *limited)
            resumed = logs(
                "resumed", *limited, f"--resume={folder}/limited/checkpoint-2"
            )
        print(*map(losses, (expected, first, resumed)), sep="\n")
        self.assertEqual(len(losses(expected)), 6)
        for history in (first, resumed):
            self.assertEqual(losses(history), losses(expected), atol=0, rtol=1e-4)
            self.assertLessEqual(max(x.get("memory_peak_gib", 0) for x in history), 2.9)
        self.assertGreater(max(x.get("memory_recomputed", 0) for x in first), 0)


if __name__ == "__main__":
    run_tests()
