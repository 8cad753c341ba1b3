# Owner(s): ["module: functorch"]
"""The trainers, on a model whose weights, gradients and state do not fit."""

import contextlib
import functools
import tempfile
import unittest
from pydoc_data.topics import topics
from unittest import mock

import bitsandbytes
import datasets
import transformers
import trl
from ac_common_limit import MemoryLimitTestCase, Model, tokens
from test_ac_memory_limit_state import freeze, Job, tight
from test_lightning import Logger, pl
from test_pretrained import DECODER

import torch
from torch._dynamo.memory_limit.host.homes import can_move
from torch._functorch import config
from torch.testing._internal.common_utils import run_tests, slowTest
from torch.utils.memory_limit import MemoryLimit
from torch_knapsack.hf import limit_memory
from torch_knapsack.lightning import LimitMemory


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model(width=128, depth=6)

    def training_step(self, ids, _):
        self.log("loss", loss := self.model(ids))
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@unittest.skipUnless(can_move(torch.device("cpu")), "storages cannot be swapped")
class TestLargerThanTheCard(MemoryLimitTestCase):
    def folder(self):
        self.addCleanup((stack := contextlib.ExitStack()).close)
        return stack.enter_context(tempfile.TemporaryDirectory())

    def test_a_limit_takes_no_further_arguments(self):
        with self.assertRaisesRegex(TypeError, "give device, strict and host to Memo"):
            LimitMemory(MemoryLimit("1GiB"), host="1GiB")

    @slowTest
    @config.patch(activation_memory_tiling=False)
    def test_an_8_bit_optimizer_gives_the_same_bits(self):
        job = functools.partial(Job, optimizer=bitsandbytes.optim.AdamW8bit)
        expected = job().train().values()
        # No peak is checked: on the CPU its custom op makes temporaries, which no limit sees.
        self.assertTrue((ours := job(tight()).train()).values() == expected)
        self.assertRegex(str(ours.limit), "optimizer state on the host")

    @slowTest
    @config.patch(activation_memory_tiling=False)
    def test_4_bit_weights_give_the_same_bits(self):
        def quantize(model):
            freeze(model)
            for path, old in list(model.layers.named_modules()):
                if isinstance(old, torch.nn.Linear):
                    new = bitsandbytes.nn.Linear4bit(*old.weight.shape[::-1], False)
                    model.layers.set_submodule(
                        path, new.to("cpu").requires_grad_(False)
                    )

        expected = Job(prepare=quantize).train().values()
        ours = Job(tight(15 * 2**16), prepare=quantize).train()
        self.assertTrue(ours.values() == expected)
        self.assertRegex(str(ours.limit), "weights on the host")

    @slowTest
    def test_lightning_takes_a_placed_model(self):
        def losses(task, *callbacks):
            trainer = pl.Trainer(
                callbacks=list(callbacks),
                max_steps=5,
                accelerator="cpu",
                gradient_clip_val=0.1,
                log_every_n_steps=1,
                logger=Logger(),
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            trainer.fit(task, torch.utils.data.DataLoader([tokens(64)] * 5, None))
            return trainer.logger.column("loss")

        expected, limit = losses(Task()), tight(4 * 2**20)
        found = losses(limit.place(Task()), LimitMemory(limit, backend="aot_eager"))
        self.assertEqual(found, expected, atol=0, rtol=1e-5)
        self.assertLessEqual(limit.peak_bytes, 4 * 2**20)
        self.assertRegex(str(limit), "optimizer state on the host")

    @slowTest
    def test_a_pretrained_model_is_fine_tuned_stopped_and_resumed(self):
        """Its weights take 513 MiB, and with gradients and Adam's state 2 GiB."""

        def load(name=DECODER):
            return transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype="float32"
            )

        class Stop(transformers.TrainerCallback):
            def on_save(self, args, state, control, **_):
                control.should_training_stop = True

        def train(folder, limit=None, callbacks=None, resume=None):
            trainer = trl.SFTTrainer(
                limit.place(load()) if limit else load(),
                trl.SFTConfig(
                    folder,
                    max_steps=6,
                    max_length=64,
                    per_device_train_batch_size=2,
                    save_steps=3,
                    save_strategy="steps" if callbacks else "no",
                    logging_steps=1,
                    bf16=False,
                    use_cpu=True,
                ),
                train_dataset=datasets.Dataset.from_dict(
                    {"text": [topics[name][:600] for name in sorted(topics)[:12]]}
                ),
                callbacks=callbacks,
            )
            if limit:
                trainer.args.torch_compile_backend = "aot_eager"
                limit_memory(trainer, limit)
            trainer.train(resume)
            trainer.save_model()
            if limit:
                print(limit)
                self.assertLessEqual(limit.peak_bytes, 2**30)
            return [x["loss"] for x in trainer.state.log_history if "loss" in x]

        def weights(name):
            return torch.nn.utils.parameters_to_vector(load(name).parameters()).detach()

        plain, ours = self.folder(), self.folder()
        expected = train(plain)
        train(ours, MemoryLimit("1GiB", "cpu", host="3GiB"), [Stop()])
        with mock.patch("torch.load", wraps=torch.load) as read:
            found = train(ours, MemoryLimit("1GiB", "cpu", host="3GiB"), resume=True)
        (call,) = (x for x in read.mock_calls if x.args[0].endswith("optimizer.pt"))
        self.assertTrue(call.kwargs["mmap"])  # Or the host would hold the state twice.
        theirs = weights(plain)
        error = (weights(ours) - theirs).norm() / (theirs - weights(DECODER)).norm()
        print(expected, found, float(error))
        # TRL's own head sums in another order than ours.
        self.assertEqual(found, expected, atol=0, rtol=1e-5)
        self.assertLess(error, 1e-2)


if __name__ == "__main__":
    run_tests()
