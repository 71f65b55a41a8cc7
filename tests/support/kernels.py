"""Which Triton kernels the package has, and which of them a piece of code launches."""

import contextlib
import importlib
import pkgutil
from unittest import mock

from triton.runtime.jit import KernelInterface

from fusewright.kernels import jit

ALL_KERNELS = {
    name
    for module in pkgutil.iter_modules(jit.__path__)
    for name in vars(importlib.import_module(f"{jit.__name__}.{module.name}"))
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
