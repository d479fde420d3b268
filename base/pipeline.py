"""From `one_pass`'s functions to a result that numba's dispatcher can call and the cache can keep."""

from __future__ import annotations

from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import bytecode, cgutils, compiler, environment, funcdesc, types

from fgc.base.one_pass import Module
from fgc.base.operations import Operations, Value


def compiled(function: Any, kinds: tuple[Any, ...], context: Any, flags: Any, *, emitted: bool) -> Any:
    """numba's `CompileResult` for a function and the types of its arguments.

    A kernel's entry takes Python's objects, since numba's wrapper for tuples of arrays is as slow to compile as most
    kernels. So a function that numba's own front end compiles can call an `inline`, but no `kernel`.
    """
    identity, from_python = bytecode.FunctionIdentity.from_function(function), not flags.no_cpython_wrapper
    library = context.codegen().create_library(identity.func_qualname)
    library.enable_object_caching()
    with context.push_code_library(library):
        module = Module(context, library.create_ir_module(identity.unique_name))
        _, kind = body = module.function(function, kinds, inline=True, emitted=emitted)
        names = function.__module__, identity.func_qualname, identity.unique_name
        described = funcdesc.PythonFunctionDescriptor(
            True, *names, "", None, kind, None, identity.arg_names, (), context.mangler, kinds, flags.forceinline,
            abi_tags=[flags.get_mangle_string()], uid=identity.unique_id,
        )  # fmt: skip
        described.argtypes = (types.pyobject,) * len(kinds) if from_python else kinds
        entry = context.declare_function(module.llvm, described)
        builder = ir.IRBuilder(entry.append_basic_block())
        do, given = Operations(context, builder), context.call_conv.decode_arguments(builder, described.argtypes, entry)
        if from_python:
            api = context.get_python_api(builder)
            arguments = list(map(partial(_unboxed, api), given, kinds))
            found = module.call(builder, body, arguments, partial(api.restore_thread, api.save_thread()))
        else:
            found = module.call(builder, body, list(map(do.typed, given, kinds)))
        context.call_conv.return_value(builder, context.get_return_value(builder, kind, do.cast(found, kind)))
        context.declare_env_global(module.llvm, context.get_env_name(described))
        library.add_ir_module(module.llvm)
        shared = environment.Environment.from_fndesc(described)
        if from_python:
            context.create_cpython_wrapper(library, described, shared, None)
    point = context.get_executable(library, described, shared)
    context.insert_user_function(point, described, [library])
    return compiler.compile_result(
        typing_context=context.typing_context, target_context=context, entry_point=point, library=library,
        signature=kind(*kinds), objectmode=False, lifted=(), fndesc=described, environment=shared, reload_init=[],
    )  # fmt: skip


def _unboxed(api: Any, given: Any, kind: Any) -> Value:
    """The dispatcher has chosen this entry by the object's type, so only a number that is too large can fail."""
    if isinstance(kind, types.BaseTuple):
        return Value(tuple(_unboxed(api, api.tuple_getitem(given, k), each) for k, each in enumerate(kind)), kind)
    if isinstance(kind, types.Array):
        place = cgutils.alloca_once(api.builder, api.context.get_value_type(kind))
        api.numba_array_adaptor(given, api.builder.bitcast(place, api.voidptr))
        return Value(api.builder.load(place), kind)
    native = api.to_native_value(kind, given)
    assert native.cleanup is None, kind
    with cgutils.if_unlikely(api.builder, native.is_error):
        api.context.call_conv.return_exc(api.builder)
    return Value(native.value, kind)
