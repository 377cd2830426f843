"""Turns a Numba loop into object code that needs nothing of Numba to run."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import config, types
from numba.core.compiler_lock import global_compiler_lock

from opgraph.backends.cpu.native.numba_types import I32, I64, Pointer, llvm_stored
from opgraph.backends.kernel import Decline

Kind = str | int  # of an argument: "int", "float", a dtype's name for a pointer, or a constant to specialise on


def compile_loop(name: str, kinds: Sequence[Kind], symbol: str, machine: Any, source: str = "") -> bytes:
    """Returns object code that defines `int64 symbol(int64* arguments, int64 start, int64 stop, int64 worker)`."""
    if config.DISABLE_JIT:  # by a program, or by .numba_config.yaml
        raise Decline("Numba's DISABLE_JIT is set")
    function = _generated(name, source) if source else pkgutil.resolve_name(name)
    parameters = (types.int64, types.int64, types.int64, *map(_numba_type, kinds))
    folded, code_object = parameters, function.py_func.__code__
    if code_object.co_flags & inspect.CO_VARARGS:  # Numba sees a tuple there, which it passes as its items
        named = code_object.co_argcount
        folded = (*parameters[:named], types.StarArgTuple(parameters[named:]))
    with global_compiler_lock:
        function.compile(types.int64(*folded))
        module = llvm.parse_assembly(function.inspect_llvm(folded))
        entry = _entry(symbol, function.overloads[folded].fndesc.mangled_name, parameters[3:])
        entry.triple, entry.data_layout = module.triple, module.data_layout
        module.link_in(llvm.parse_assembly(str(entry)))
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != symbol:
                value.linkage = "internal"
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0)))
        needed = [value.name for value in module.functions if value.name.startswith(("numba_", "NRT_", "Py"))]
        if needed:
            raise TypeError(f"{name} calls into Numba's runtime: {needed}")
        code: bytes = machine.emit_object(module)
    return code


def _generated(name: str, source: str) -> Any:
    """Runs generated source, and returns the loop that it defines. That source never holds text from a model."""
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(source, namespace)
    return namespace[name.partition(":")[2]]


def _numba_type(kind: Kind) -> Any:
    if isinstance(kind, int):
        return types.IntegerLiteral(kind)
    return {"int": types.int64, "float": types.float64}.get(kind) or Pointer(kind)


def _entry(symbol: str, target: str, parameters: Sequence[Any]) -> Any:
    """Returns a module whose one function unpacks the arguments and calls the loop, by Numba's convention."""
    module = ir.Module()
    entry = ir.Function(module, ir.FunctionType(I64, [I64.as_pointer(), I64, I64, I64]), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    result, exception = builder.alloca(I64), builder.alloca(I64.as_pointer())
    arguments = [result, exception, *entry.args[1:]]
    for index, parameter in enumerate(parameters):
        word = builder.load(builder.gep(entry.args[0], [I64(index)]))
        if isinstance(parameter, Pointer):
            word = builder.inttoptr(word, llvm_stored(parameter).as_pointer())
        arguments.append(builder.bitcast(word, ir.DoubleType()) if parameter == types.float64 else word)
    builder.call(ir.Function(module, ir.FunctionType(I32, [a.type for a in arguments]), target), arguments)
    builder.ret(builder.load(result))
    return module
