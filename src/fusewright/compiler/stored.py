"""What every key in the compile cache holds, and verdicts that are kept there."""

import contextlib
import json
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import asdict

import torch

from fusewright.compat import inductor
from fusewright.compiler.fingerprint import fingerprint
from fusewright.config import Config
from fusewright.disk_cache import DiskCache
from fusewright.portable import digest
from fusewright.reporting.site import Code, Reason

_LIBRARIES = ("torch", "triton", "transformers")


def store_for(config: Config) -> DiskCache | None:
    """A stored graph would dump nothing. Who may write to a file is known only on POSIX."""
    is_on = os.name == "posix" and config.compile_cache_mib and not config.dump and inductor.caches_are_on()
    return DiskCache(config.compile_cache_mib) if is_on else None


def environment(config: Config) -> str:
    """Our source, settings and providers, the GPUs and the libraries."""
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    runtimes = (torch.version.cuda, torch.version.hip, sys.version, platform.machine())
    return digest(fingerprint(config), versions, runtimes)


def remembered(
    config: Config, subject: Callable[[], object], check: Callable[[], Reason | None]
) -> Reason | None:
    """The verdict of `check`, from any process that ran it on an equal `subject`."""
    try:
        store = store_for(config)
        key = digest("verdict", environment(config), subject()) if store else ""
    except Exception:  # a model may hold anything, and is then checked at each start
        store = None
    for data in store.read(key) if store else ():
        return json.loads(data, object_hook=lambda fields: Reason(**fields))
    verdict = check()
    if store and not (verdict and verdict.code == Code.UNCHECKED):
        with contextlib.suppress(OSError):  # the model's graphs then fail too, and say why
            store.write(key, "json", json.dumps(verdict and asdict(verdict)).encode())
    return verdict
