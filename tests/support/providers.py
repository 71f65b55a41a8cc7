"""Providers for tests: the reference with a twist."""

import itertools

import fusewright as fw
from fusewright.ops.row.spec import RowSpec
from fusewright.reporting.site import Reason

_numbers = itertools.count()


def run_reference(spec, *operands):
    return [
        out.copy_(result)
        for out, result in zip(spec.allocate(*operands), spec.run_reference(*operands), strict=True)
    ]


def changing(index, change):
    def run(spec, *operands):
        given = list(operands)
        given[index] = change(given[index])
        return run_reference(spec, *given)

    return run


def with_spec(change):
    return lambda spec, *operands: run_reference(change(spec), *operands)


class Custom(fw.Provider):
    def __init__(self, name, run=run_reference, without=None, kind=RowSpec):
        self.name, self.without, self.kind, self.calls = name, without, kind, 0

        def counted(*args):
            self.calls += 1
            return run(*args)

        self.op = self.define_op(f"test{next(_numbers)}", kind, counted)

    def fingerprint(self):
        return str(self.op)

    def declines(self, call):
        if type(call.spec) is not self.kind:
            return Reason("unsupported", f"only the {self.kind.op} op")
        return Reason("unsupported", f"no {self.without}") if self.without in call.spec.parts else None

    def emit(self, call):
        return self.op
