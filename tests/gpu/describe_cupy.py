"""Writes the emulator's list of what CuPy has, from CuPy itself, which imports without a driver.

Run `python tests/gpu/describe_cupy.py` after raising the version of CuPy in the `cuda-check` extra.
"""

import inspect
import json
import re
from inspect import Parameter

import cupy
import numpy as np

MODULES = ("", "fft.", "linalg.", "random.", "lib.stride_tricks.", "cuda.")
CLASSES = ("ndarray.", "random.Generator.", "random.RandomState.")
NEVER_ARRAYS = ("axes", "axis", "copy", "dtype", "keepdims", "kwargs", "kwds", "order", "pad_width", "size")


def describe():
    api = {"version": cupy.__version__, "functions": {}, "ufuncs": {}, "from_numpy": {}, "others": []}
    homes = {"": np, "exceptions.": np.exceptions, "linalg.": np.linalg}
    numpy_names = {id(member): prefix + name for prefix, home in homes.items() for name, member in vars(home).items()}
    for prefix in (*MODULES, *CLASSES):
        for name, member in public_members(prefix):
            numpys = find(np, name) or find(np, name.removeprefix("ndarray."))
            if isinstance(member, cupy.ufunc) and isinstance(numpys, np.ufunc):
                api["ufuncs"][name] = " ".join(member.types)
            elif member is numpys:
                api["from_numpy"][name] = name
            elif id(member) in numpy_names and not inspect.ismodule(member):
                api["from_numpy"][name] = numpy_names[id(member)]
            elif is_function(member) and is_function(numpys):
                api["functions"][name] = parameters(name, is_method=prefix in CLASSES)
            elif not inspect.ismodule(member) or member.__name__.startswith("cupy"):
                api["others"].append(name)
    return api


def find(root, name):
    for part in filter(None, name.split(".")):
        root = getattr(root, part, None)
    return root


def is_function(member):
    return callable(member) and not inspect.isclass(member)


def public_members(prefix):
    owner = find(cupy, prefix)
    return [(prefix + name, getattr(owner, name)) for name in dir(owner) if not re.match("_|annotations", name)]


def signature(function):
    if isinstance(function, cupy.ufunc):
        return inspect.signature(lambda x, out=None: None)
    if function is cupy.matmul:  # a generalised ufunc, which shows no signature
        return inspect.signature(lambda x1, x2, out=None, **kwargs: None)
    # A compiled function's docstring starts with its signature, C types included.
    header = re.match(r"[\w.]+\((.*)\)( -> .*)?$", function.__doc__ or "", re.MULTILINE)
    if inspect.isfunction(function) or not header:
        return inspect.signature(function)
    text = re.sub(r"[\w.]+ (?=[a-z])|\\", "", header[1])
    return inspect.signature(eval(f"lambda {text}: None", {"numpy": np, "np": np, "cupy": cupy}))


def parameters(name, is_method):
    """In the notation of the emulator's `differences.py`. A method's `self` is left out."""
    plain = name.removeprefix("ndarray.")
    docstrings = [getattr(find(module, path), "__doc__", None) or "" for module in (cupy, np) for path in (name, plain)]
    words, starred = [], False
    for p in list(signature(find(cupy, name)).parameters.values())[is_method:]:
        if p.kind is Parameter.KEYWORD_ONLY and not starred:
            words.append("*")
        stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}.get(p.kind, "")
        starred |= p.kind is Parameter.KEYWORD_ONLY or bool(stars)
        default = "" if p.default is Parameter.empty else "=None" if p.default is None else "="
        is_distributions = name.startswith("random.") and p.name not in NEVER_ARRAYS
        words.append(f"{stars}{p.name}{'^' if is_distributions else mark(p, docstrings)}{default}")
    return ", ".join(words)


def mark(parameter, docstrings):
    """What a parameter takes, by the type that the first docstring to name it gives."""
    name = parameter.name
    if name in NEVER_ARRAYS or name == "out":
        return "!" * (name == "out")
    pattern = re.compile(rf"^\s*(?:\w+, )*\**{name}(?:, \w+)* ?(?:\((.*?)\)[ :]|: (.*))", re.MULTILINE)
    typed = next(filter(None, map(pattern.search, docstrings)), None)
    text = (typed[1] or typed[2]).lower() if typed else ""
    if "array" not in text:
        return ""
    if re.search("(sequence|list|tuple) of", text) and parameter.kind is not Parameter.VAR_POSITIONAL:
        return "#"
    return "?" if re.search("scalar|float|int", text) else "!"


if __name__ == "__main__":
    from opgraph.testing.emulator import api

    api.FILE.write_text(json.dumps(describe(), indent=1) + "\n")
