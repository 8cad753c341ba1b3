# Owner(s): ["module: functorch"]

import importlib.metadata
import runpy
import sys
import tempfile
from unittest import mock

import pytorch_lightning as pl
import trl.trainer.utils
from test_estimate import save_llama
from test_trl import make_trainer
from tool_fixtures import ROOT

from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch_knapsack.estimate import estimate, EstimateError
from torch_knapsack.hf import limit_memory
from torch_knapsack.lightning import LimitMemory
from torch_knapsack.versions import check_version, SUPPORTED


def installed(package, version):
    def version_of(name):
        return version if name == package else real(name)

    real = importlib.metadata.version
    return mock.patch.object(importlib.metadata, "version", version_of)


@instantiate_parametrized_tests
class TestVersions(TestCase):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = folder.name

    def test_the_extras_have_the_bounds(self):
        with mock.patch("setuptools.setup") as setup:
            runpy.run_path(str(ROOT / "setup.py"))
        extras = setup.call_args.kwargs["extras_require"]
        self.assertIn(f"transformers{SUPPORTED['transformers']}", extras["hf"])
        self.assertIn(f"trl{SUPPORTED['trl']}", extras["trl"])
        bounds = SUPPORTED["pytorch_lightning"]
        self.assertIn(f"pytorch-lightning{bounds}", extras["lightning"])

    def test_a_development_build_is_supported(self):
        with installed("transformers", "5.99.0.dev0"):
            check_version("transformers")

    @parametrize(
        "package,version",
        [("transformers", "5.0.0"), ("transformers", "6.0.0"), ("accelerate", "1.1.0")],
        name_fn=lambda package, version: f"{package}_{version[0]}",
    )
    def test_importing_hf_names_the_version(self, package, version):
        with installed(package, version), mock.patch.dict(sys.modules):
            del sys.modules["torch_knapsack.hf"]
            with self.assertRaisesRegex(ImportError, f"support {package} {version}: "):
                importlib.import_module("torch_knapsack.hf")

    def test_a_trainers_libraries_are_named(self):
        trainer = make_trainer("SFT", self.folder, lora=True)
        for package, version in ("trl", "1.14.0"), ("peft", "0.10.0"):
            with installed(package, version):
                with self.assertRaisesRegex(ImportError, f"{package} {version}: "):
                    limit_memory(trainer, "1GiB")
        with installed("pytorch_lightning", "1.9.5"):
            limit_memory(trainer, "1GiB")
            with self.assertRaisesRegex(ImportError, "pytorch_lightning 1.9.5: "):
                LimitMemory("1GiB").setup(pl.Trainer(logger=False), None, "fit")

    def test_a_trl_with_another_head_is_named(self):
        class Reordered:
            def forward(ctx, weight, hidden):
                pass

        trainer = make_trainer("SFT", self.folder)
        for head in (None, Reordered):
            with mock.patch.object(trl.trainer.utils, "_ChunkedLogProbFunction", head):
                with self.assertRaisesRegex(ImportError, f"trl {trl.__version__}, "):
                    limit_memory(trainer, "1GiB")

    @parametrize("package", ["transformers", "peft"])
    def test_estimate_names_the_version(self, package):
        save_llama(self.folder)
        with installed(package, "0.1.0"):
            with self.assertRaisesRegex(EstimateError, f"support {package} 0.1.0: "):
                estimate(self.folder, "L4", lora=8)


if __name__ == "__main__":
    run_tests()
