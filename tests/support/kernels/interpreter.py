"""Additions to Triton's interpreter, for tests."""

import contextlib
import dataclasses
import sys
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def mend_bfloat16():
    """It stores bfloat16 as uint16, multiplies those as integers, and casts by truncating. PyTorch does it right."""
    dot = InterpreterBuilder.create_dot
    cast = InterpreterBuilder.cast_impl

    def as_float(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle(torch.tensor(handle.data.view(np.int16)).view(torch.bfloat16).float().numpy(), tl.float32)

    def mended_cast(builder, handle, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, as_float(handle), dtype)
        rounded = torch.tensor(as_float(handle).data).bfloat16()
        return TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)

    def mended_binary(builder, left, right, operation, binary=InterpreterBuilder.binary_op):
        if left.dtype.scalar != tl.bfloat16:
            return binary(builder, left, right, operation)
        result = binary(builder, as_float(left), as_float(right), operation)
        return result if result.data.dtype == bool else mended_cast(builder, result, tl.bfloat16)

    InterpreterBuilder.binary_op = mended_binary
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, as_float(a), as_float(b), *rest)
    InterpreterBuilder.cast_impl = mended_cast


def mend_loop_bounds():
    """Triton 3.6 takes the int of a one-element array, which NumPy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


def hurry():
    """It patches the language again at each call of a helper, and works out overflows that it then ignores."""
    patch = interpreter._patch_lang
    patched = set()

    def once_a_launch(function):
        is_launch = sys._getframe(1).f_locals["self"].__class__ is interpreter.GridExecutor
        if is_launch:
            patched.clear()
        if (module := function.__module__) not in patched:
            patched.add(module)
            return patch(function)

    interpreter._patch_lang = once_a_launch
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def remember_types():
    """It spends most of its time in working out the same few types and shapes again."""
    np_dtype = interpreter._get_np_dtype
    make_block = tl.block_type.__init__
    make_tensor = tl.tensor.__init__
    np_dtypes = {}
    blocks = {}
    tensors = {}

    def known_np_dtype(dtype):
        if dtype.name not in np_dtypes:
            np_dtypes[dtype.name] = np_dtype(dtype)
        return np_dtypes[dtype.name]

    def known_block(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def known_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    interpreter._get_np_dtype = known_np_dtype
    tl.block_type.__init__ = known_block
    tl.tensor.__init__ = known_tensor


@contextlib.contextmanager
def counting_reads(tensor):
    """Yields, for each element of a contiguous tensor, how often kernels have loaded it."""
    counts = np.zeros(tensor.numel(), dtype=int)
    load = InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *rest):
        live = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        index = (live - tensor.data_ptr()) // tensor.element_size()
        np.add.at(counts, index[(index >= 0) & (index < len(counts))], 1)
        return load(builder, pointers, mask, *rest)

    with mock.patch.object(InterpreterBuilder, "create_masked_load", counted):
        yield counts.reshape(tensor.shape)
