"""Measuring memory collects garbage first, which is slow once many libraries are loaded."""

import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _without_garbage_of_earlier_files():
    gc.collect()


@pytest.fixture(autouse=True)
def _collecting_only_what_the_test_makes():
    gc.freeze()
    yield
    gc.unfreeze()
