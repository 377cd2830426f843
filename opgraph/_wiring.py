"""Hands the lower layers what they need from later ones, and registers the built-in kernels."""

import pkgutil

from opgraph import ops  # noqa: F401
from opgraph.autodiff import grad
from opgraph.backends import array, cpu  # noqa: F401
from opgraph.backends.evaluate import evaluate
from opgraph.backends.gpu import kernels, vendor  # noqa: F401
from opgraph.builder import picture
from opgraph.builder.graph import build_expansion
from opgraph.drawing import render
from opgraph.executor.direct import call
from opgraph.infer import hooks

hooks.call = call
hooks.evaluate = evaluate
hooks.expand = build_expansion
hooks.grad = grad
hooks.reduce = lambda op: pkgutil.resolve_name("opgraph.pickling:reduce_op")(op)  # few programs need it
picture.render = render
