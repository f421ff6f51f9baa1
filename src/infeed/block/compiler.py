"""Numba's compiler, without work that would delay a first run for nothing.

Numba optimises each function and makes machine code of it, and then does both again in each caller. A part is
never called from Python, so here it only becomes LLVM's code, for its callers to link.
"""

import gc
from types import SimpleNamespace
from typing import Any

from numba.core import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock


class _PartLibrary(JITCodeLibrary):  # type: ignore[misc]
    @property
    def codegen(self) -> Any:
        """Numba would store the function's Python environment in its machine code."""
        return SimpleNamespace(set_env=lambda *_: None)

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class PartCompiler(Compiler):  # type: ignore[misc]
    """The `pipeline_class` of a function that only kernels call."""

    def __init__(self, typing_context: Any, target_context: Any, _library: None, *rest: Any) -> None:
        super().__init__(typing_context, target_context, _PartLibrary(target_context.codegen(), "part"), *rest)


def ignore_literals(dispatcher: Any) -> None:
    """Compile a function once for each set of types, and not again for each constant that a kernel passes."""
    template_for = dispatcher.get_call_template
    dispatcher.get_call_template = lambda given, named: template_for(tuple(map(types.unliteral, given)), named)


def pause_collector(dispatcher: Any) -> None:
    """Compile with the garbage collector off: it would go through all of a trainer's objects many times."""
    compile_for = dispatcher.compile

    def compile_paused(signature: Any) -> Any:
        with global_compiler_lock:
            was_on = gc.isenabled()
            gc.disable()
            try:
                return compile_for(signature)
            finally:
                if was_on:
                    gc.enable()

    dispatcher.compile = compile_paused
