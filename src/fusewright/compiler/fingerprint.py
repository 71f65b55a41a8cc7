"""The pass's share of the compile cache's key."""

import functools
import hashlib
import json
from pathlib import Path

from fusewright.config import BUILT_IN_PROVIDERS, Config
from fusewright.providers.resolve import resolve_provider
from fusewright.target import targets_in_use


@functools.cache
def _source_digest() -> str:
    """Kernels hide behind opaque ops, so Inductor's own key does not see them change."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.relative_to(package).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def fingerprint(config: Config) -> str:
    providers = [resolve_provider(provider) for provider in config.providers or BUILT_IN_PROVIDERS]
    facts = {
        "source": _source_digest(),
        "config": config.to_dict(),
        "providers": [provider.fingerprint() for provider in providers],
        "gpus": [repr(target) for target in targets_in_use()],
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
