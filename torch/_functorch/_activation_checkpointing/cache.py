"""
Keeps what planning found out, beside Inductor's caches and under their switches.

Entries travel with ``torch.compiler.save_cache_artifacts``. One that is damaged, or that
cannot be written, is a miss.
"""

import hashlib
import logging
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.compiler._cache import (
    CacheArtifact,
    CacheArtifactFactory,
    CacheArtifactManager,
)


log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def key_of(*parts: object) -> str:
    """Each part's ``repr`` must be the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _path(key: str) -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir(), "activation_memory", key)


def _checksum(key: str, pickled: bytes) -> bytes:
    return hashlib.sha256(key.encode() + pickled).digest()


@CacheArtifactFactory.register
class ActivationMemoryCacheArtifact(CacheArtifact):
    @staticmethod
    def type() -> str:
        return "activation_memory"

    def populate_cache(self) -> None:
        from torch._inductor.codecache import write_atomic

        try:
            write_atomic(str(_path(self.key)), self.content, make_dirs=True)
        except OSError:
            log.debug("Cannot write the entry %s", self.key, exc_info=True)


def _record(key: str, content: bytes) -> None:
    CacheArtifactManager.record_artifact(
        ActivationMemoryCacheArtifact.type(), key, content
    )


def store(key: str, value: object) -> None:
    if not torch.compiler.config.force_disable_caches:
        pickled = pickle.dumps(value)
        content = _checksum(key, pickled) + pickled
        ActivationMemoryCacheArtifact(key, content).populate_cache()
        _record(key, content)


def load(key: str) -> Any:
    """The value that was stored under ``key``, or None."""
    if torch.compiler.config.force_disable_caches:
        return None
    try:
        content = _path(key).read_bytes()
    except OSError:
        return None
    pickled = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(key, pickled):
        log.debug("The entry %s is damaged", key)
        return None
    _record(key, content)
    return pickle.loads(pickled)
