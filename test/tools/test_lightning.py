# Owner(s): ["module: functorch"]

import contextlib
import io
import os
import re
import tempfile
import time
from unittest import mock

import pytorch_lightning as pl
from ac_common_limit import MemoryLimitTestCase, Model, tokens
from activation_benchmark.total import total_peak

import torch
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    slowTest,
    subtest,
)
from torch_knapsack.lightning import LimitMemory
from torch_knapsack.trainers.steps import LimitedSteps


class Task(pl.LightningModule):
    def __init__(self, batch_size=2048):
        super().__init__()
        self.net, self.batch_size = Model(depth=2), batch_size

    def training_step(self, batch, batch_idx):
        hidden = self.net.hidden(self.net.table(batch), self.net.layers)
        logits = self.net.head(hidden)
        self.log("mean_logit", logits.mean())
        loss = torch.nn.functional.cross_entropy(logits, batch)
        self.log_dict({"loss": loss})
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(tokens(2**15), self.batch_size)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class ManualTask(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        loss = self.net(batch)
        self.log("loss", loss)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


class Logger(pl.loggers.Logger):
    name, version = "test", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, params):
        pass

    def column(self, key):
        return [row[key] for row in self.rows if key in row]


class Peaks(pl.Callback):
    def __init__(self):
        self.peaks, self.batch = [], contextlib.ExitStack()

    def on_train_batch_start(self, *_):
        self.batch.enter_context(total_peak(self.peaks))

    def on_train_batch_end(self, *_):
        self.batch.close()

    on_validation_batch_start = on_train_batch_start
    on_validation_batch_end = on_train_batch_end


@instantiate_parametrized_tests
class TestLightning(MemoryLimitTestCase):
    def trainer(self, *callbacks, **options):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        defaults = dict(
            max_steps=4,
            limit_val_batches=1,
            val_check_interval=3,
            log_every_n_steps=1,
            accelerator="cpu",
            enable_progress_bar=False,
            enable_model_summary=False,
            logger=Logger(),
            default_root_dir=folder.name,
        )
        return pl.Trainer(callbacks=list(callbacks), **defaults | options)

    def fit(self, task, *callbacks, **options):
        trainer = self.trainer(peaks := Peaks(), *callbacks, **options)
        with peaks.batch:
            trainer.fit(task)
        return trainer.logger, max(peaks.peaks)

    @parametrize(
        "task,options",
        [
            subtest((Task, dict(accumulate_grad_batches=2)), "accumulation"),
            subtest((ManualTask, {}), "manual", [slowTest]),
            subtest((Task, dict(precision="bf16-mixed")), "mixed", [slowTest]),
            subtest((Task, dict(strategy="ddp")), "ddp", [slowTest]),
        ],
    )
    @mock.patch.dict(os.environ)  # DDP leaves its rank there.
    def test_half_of_plain_holds_with_the_same_logs(self, task, options):
        expected, total = self.fit(task(), **options)
        callback = LimitMemory(total // 2, backend="aot_eager")
        logger, peak = self.fit(model := task(), callback, **options)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        self.assertLessEqual(peak, total // 2)
        tolerance = 2e-2 if "precision" in options else 1e-4
        for key in ("loss", "mean_logit", "val_loss"):
            self.assertEqual(
                logger.column(key), expected.column(key), atol=tolerance, rtol=0
            )
        self.assertEqual(
            logger.column("memory_peak_gib")[-1] * 2**30,
            callback.limit.peak_bytes,
            rtol=0.02,
            atol=0,
        )
        self.assertGreater(logger.column("memory_recomputed")[-1], 0)
        self.assertNotIn("training_step", vars(model))
        if task is Task:
            graphs = re.findall(r"(\S+) \[\d+/\d+\]", str(callback.limit))
            self.assertEqual(graphs, ["Layer.forward", "head_and_loss"])

    def test_a_checkpoint_resumes_without_the_callback(self):
        limited = self.trainer(
            LimitMemory("1GiB", backend="aot_eager"), max_steps=1, limit_val_batches=0
        )
        limited.fit(Task(64))
        limited.save_checkpoint(path := f"{limited.default_root_dir}/last.ckpt")
        resumed = self.trainer(max_steps=1, limit_val_batches=0)
        resumed.fit(task := Task(64), ckpt_path=path)
        self.assertEqual(task.state_dict(), limited.lightning_module.state_dict())

    @slowTest
    def test_the_batch_size_finder_keeps_to_the_limit(self):
        callback, task = LimitMemory("3MiB", backend="aot_eager"), Task()
        trainer = self.trainer(callback, limit_val_batches=0)
        found = pl.tuner.Tuner(trainer).scale_batch_size(
            task, init_val=2048, max_val=2**15, steps_per_trial=2, margin=0
        )
        self.assertTrue(2048 <= found < 2**14, found)
        trainer.fit(task)
        self.assertLessEqual(callback.limit.peak_bytes, 3 * 2**20)

    def test_a_refusal_leaves_the_trainer_as_it_was(self):
        trainer = self.trainer(
            LimitMemory("100KiB", backend="eager"), limit_val_batches=0
        )
        with self.assertRaisesRegex(torch.OutOfMemoryError, "lowest total"):
            trainer.fit(Task())
        self.assertNotIn("training_step", vars(trainer.strategy))
        self.assertIsNone(torch._dynamo.compile_scope.active)

    def test_deepspeed_is_refused(self):
        # Its constructor needs the deepspeed package.
        trainer = mock.Mock(strategy=object.__new__(pl.strategies.DeepSpeedStrategy))
        with self.assertRaisesRegex(ValueError, "does not work with DeepSpeed"):
            LimitMemory("1GiB").setup(trainer, Task(), "fit")

    @mock.patch("torch_knapsack.trainers.steps._PATIENCE", 0)
    def test_a_slow_first_step_says_why_once(self):
        steps = LimitedSteps(LimitMemory("1GiB").limit, speaks=True)
        with contextlib.redirect_stderr(io.StringIO()) as terminal:
            for _ in range(2):
                with steps:
                    steps.open()
                    while not terminal.getvalue().endswith("\n"):
                        time.sleep(0.01)
        self.assertEqual(terminal.getvalue().count("compiling the model"), 1)


if __name__ == "__main__":
    run_tests()
