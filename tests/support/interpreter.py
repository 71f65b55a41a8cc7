"""Makes Triton's interpreter compute bf16 and FP8 as torch does.

Unpatched, it truncates to bf16, does bf16 arithmetic on bit patterns and loses the carry when rounding to
FP8. These are private names: tests/kernels/test_interpreter.py fails if a patch stops applying.
"""

from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

NARROW = {
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e4b8: torch.float8_e4m3fnuz,
}


def _is_narrow(*types):
    return any(ty.scalar in NARROW for ty in types)


def _widen(handle):
    ty = handle.dtype.scalar
    if ty not in NARROW:
        return handle.data
    bits = np.array(handle.data).view(np.int16 if ty == tl.bfloat16 else np.uint8)
    return torch.from_numpy(bits).view(NARROW[ty]).float().numpy()


def _narrow(data, ty):
    if ty not in NARROW:
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(ty)), ty)
    values = torch.from_numpy(np.array(data, dtype=np.float32))
    if ty == tl.bfloat16:
        return interpreter.TensorHandle(values.bfloat16().view(torch.int16).numpy().view(np.uint16), ty)
    limit = torch.finfo(NARROW[ty]).max  # casts on a GPU saturate
    return interpreter.TensorHandle(values.clamp(-limit, limit).to(NARROW[ty]).view(torch.uint8).numpy(), ty)


def _patch_builder():
    builder = interpreter.InterpreterBuilder
    cast, fp_to_fp, binary, unary = (
        builder.cast_impl,
        builder.create_fp_to_fp,
        builder.binary_op,
        builder.unary_op,
    )

    def cast_impl(self, x, ty):
        return _narrow(_widen(x), ty.scalar) if _is_narrow(x.dtype, ty) else cast(self, x, ty)

    def create_fp_to_fp(self, x, ty, mode):
        return cast_impl(self, x, ty) if _is_narrow(x.dtype, ty) else fp_to_fp(self, x, ty, mode)

    def binary_op(self, a, b, op):
        if not _is_narrow(a.dtype, b.dtype):
            result = binary(self, a, b, op)  # it gives a comparison its operands' type, which a splat keeps
            return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        result = op(_widen(a), _widen(b))
        return (
            interpreter.TensorHandle(result, tl.int1)
            if result.dtype == bool
            else _narrow(result, a.dtype.scalar)
        )

    def unary_op(self, a, op):
        return _narrow(op(_widen(a)), a.dtype.scalar) if _is_narrow(a.dtype) else unary(self, a, op)

    def create_dot(self, a, b, accumulator, *_):
        product = np.matmul(_widen(a), _widen(b), dtype=accumulator.data.dtype)
        return interpreter.TensorHandle(product + accumulator.data, accumulator.dtype.scalar)

    builder.cast_impl, builder.create_fp_to_fp = cast_impl, create_fp_to_fp
    builder.binary_op, builder.unary_op, builder.create_dot = binary_op, unary_op, create_dot
    builder.get_bf16 = lambda self, value: _narrow(np.array([value]), tl.bfloat16)


def _patch_triton_3_6():
    """It cannot take `range` of a runtime value under NumPy 2.4, does not know e4m3fnuz, and hands
    `dot_scaled` its formats as plain strings.
    """
    patch_tensor, patch_core = interpreter._patch_lang_tensor, interpreter._patch_lang_core

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda t: int(t.handle.data.item()))

    def with_fnuz(lang, scope):
        patch_core(lang, scope)
        to_ir = lang.dtype.to_ir
        scope.set_attr(
            lang.dtype, "to_ir", lambda ty, builder: ty if ty.name == "fp8e4b8" else to_ir(ty, builder)
        )

    interpreter._patch_lang_tensor, interpreter._patch_lang_core = with_index, with_fnuz
    if triton.__version__.startswith("3.6"):
        dot_scaled = interpreter.TritonSemantic.dot_scaled
        interpreter.TritonSemantic.dot_scaled = lambda *args: dot_scaled(
            *(tl.constexpr(arg) if isinstance(arg, str) else arg for arg in args)
        )


def _skip_idle_work():
    """It patches the language anew in every helper, and computes overflow tests whose result it drops."""
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def install():
    _skip_idle_work()
    _patch_builder()
    _patch_triton_3_6()
