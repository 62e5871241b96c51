"""The decorator that compiles kernels with Numba, and the prefetch instruction for them."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from replaystore._interrupts import deferred

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile on first use, without the GIL and without bounds checks: callers validate every index first.

    Never `parallel=True`: its threads do not survive `fork`. Numba caches beside the source or in the user's cache
    folder, and notices edits only in the kernel's own file, so kernels that call each other share a file.
    """
    try:
        compiled: Any = numba.njit(nogil=True, cache=True, error_model="numpy")(function)
    except RuntimeError:  # no folder is writable: compile in each process
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
    if compiled is function:  # NUMBA_DISABLE_JIT is set
        return function
    compiled.compile = partial(_uninterrupted, compiled.compile)

    @wraps(function)
    def call(*args: Any) -> Any:
        try:
            return compiled(*args)
        except SystemError as error:
            raise _root_cause(error) from None

    vars(call)["_numba_type_"] = compiled._numba_type_  # so that other kernels call the compiled code directly
    return cast(F, call)


def _uninterrupted(compile_or_load: Callable[[Any], Any], signature: Any) -> Any:
    """A Ctrl-C inside llvmlite can leave its lock held, and the next kernel in another thread would wait forever."""
    with deferred():
        return compile_or_load(signature)


def _root_cause(error: BaseException) -> BaseException:
    """Numba runs Python code to wrap each array that a kernel returns, and turns a Ctrl-C there into `SystemError`s."""
    while isinstance(error, SystemError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], pointer), int32(0), int32(3), int32(1)])

    return numba.types.void(numba.types.int64), generate


# Starts to load the cache line at an address, which need not be a valid one.
prefetch: Callable[[Any], None] = cast(Any, intrinsic)(_prefetch)
