"""Which Triton kernels the package has, and which of them a piece of code launches."""

import contextlib
import importlib
from pathlib import Path
from unittest import mock

from triton.runtime.jit import KernelInterface

import fusewright

_SOURCE = Path(fusewright.__file__).parent
ALL_KERNELS = {
    name
    for path in _SOURCE.rglob("kernel*.py")
    if "tools" not in path.parts
    for name in vars(
        importlib.import_module(".".join(path.relative_to(_SOURCE.parent).with_suffix("").parts))
    )
    if name.endswith("_kernel")
}


@contextlib.contextmanager
def launched_kernels():
    names, with_grid = set(), KernelInterface.__getitem__

    def noted(kernel, grid):
        names.add(kernel.fn.__name__)
        return with_grid(kernel, grid)

    with mock.patch.object(KernelInterface, "__getitem__", noted):
        yield names
