"""Steps: kernels that other kernels call by address.

So only the steps that a pipeline uses are compiled, each once, and yet one call does all the work on an image.
A step takes four pointers: to its source, its target, its job, and its own numbers.
"""

import functools
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types

from infeed.block.compiler import pause_collector
from infeed.block.jit import Kernel, native
from infeed.block.kernel_cache import KernelCache

# Indexed like a 1-D array, without the checks and reference counts that keep loops from being vectorised.
Pointer = Any


def step(function: Kernel) -> Kernel:
    """Make a step, which `address_of_step` compiles for some types."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(function, error_model="numpy", **wrappers)
    dispatcher._cache = KernelCache(dispatcher)
    pause_collector(dispatcher)
    result: Kernel = dispatcher
    return result


@functools.cache
def address_of_step(
    dispatcher: Any, source: Any = np.uint8, target: Any = np.uint8, numbers: Any = float
) -> int:
    """Return where the step's machine code for these dtypes is."""
    dtypes = source, target, np.int64, numbers
    arguments = tuple([types.CPointer(numba.from_dtype(np.dtype(each))) for each in dtypes])
    dispatcher.compile(arguments)
    compiled = dispatcher.overloads[arguments]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@native
def run_step(_: Any, function: Any, source: Any, target: Any, job: Any, numbers: Any) -> Any:
    """Call the step at an address, with four addresses. Its exception passes on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kinds, convention = [types.voidptr] * 4, context.call_conv
        callee = builder.inttoptr(arguments[0], convention.get_function_type(types.none, kinds).as_pointer())
        pointers = [builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[1:]]
        status, _ = convention.call_function(builder, callee, types.none, kinds, pointers)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5), build


@native
def at(_: Any, items: Any, index: Any) -> Any:
    """A pointer to one item of a contiguous array, or to an item after another pointer."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(items, types.Array):
            start = context.make_array(items)(context, builder, start).data
        return builder.gep(start, [arguments[1]])

    return types.CPointer(items.dtype)(items, types.int64), build


@native
def address(_: Any, pointer: Any) -> Any:
    """A pointer as an integer."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], cgutils.intp_t)

    return types.int64(pointer), build


@native
def bytes_from(_: Any, start: Any) -> Any:
    """An address as a pointer to bytes."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.CPointer(types.uint8)(types.int64), build


@native
def keep(_: Any, arrays: Any) -> Any:
    """Keep arrays alive up to here. Numba frees one after its last use, whatever pointers there are."""
    return types.void(arrays), lambda context, *_: context.get_dummy_value()
