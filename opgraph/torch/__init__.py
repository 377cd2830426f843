"""opgraph in PyTorch: operators as custom ops, and a backend for `torch.compile`. Only this package imports PyTorch."""

from opgraph.torch.compiling import backend
from opgraph.torch.custom_ops import custom_op

__all__ = ["backend", "custom_op"]
