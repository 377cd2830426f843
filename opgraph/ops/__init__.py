"""The built-in operators: attributes and rules, a module per family. Their kernels are in `backends`."""

import typing as _typing

from opgraph import errors as _errors
from opgraph import registry as _registry
from opgraph.ops import microsoft as microsoft
from opgraph.ops.activations import *  # noqa: F403
from opgraph.ops.argmax import *  # noqa: F403
from opgraph.ops.arithmetic import *  # noqa: F403
from opgraph.ops.attention import *  # noqa: F403
from opgraph.ops.bitwise import *  # noqa: F403
from opgraph.ops.control import *  # noqa: F403
from opgraph.ops.convolution import *  # noqa: F403
from opgraph.ops.creation import *  # noqa: F403
from opgraph.ops.einsum import *  # noqa: F403
from opgraph.ops.functions import *  # noqa: F403
from opgraph.ops.global_pooling import *  # noqa: F403
from opgraph.ops.indexing import *  # noqa: F403
from opgraph.ops.linalg import *  # noqa: F403
from opgraph.ops.linear_attention import *  # noqa: F403
from opgraph.ops.logic import *  # noqa: F403
from opgraph.ops.losses import *  # noqa: F403
from opgraph.ops.masking import *  # noqa: F403
from opgraph.ops.normalization import *  # noqa: F403
from opgraph.ops.packed import *  # noqa: F403
from opgraph.ops.padding import *  # noqa: F403
from opgraph.ops.pooling import *  # noqa: F403
from opgraph.ops.quantization import *  # noqa: F403
from opgraph.ops.randomness import *  # noqa: F403
from opgraph.ops.rearranging import *  # noqa: F403
from opgraph.ops.recurrent import *  # noqa: F403
from opgraph.ops.reductions import *  # noqa: F403
from opgraph.ops.reshaping import *  # noqa: F403
from opgraph.ops.resizing import *  # noqa: F403
from opgraph.ops.sampling import *  # noqa: F403
from opgraph.ops.scans import *  # noqa: F403
from opgraph.ops.signal import *  # noqa: F403
from opgraph.ops.slicing import *  # noqa: F403
from opgraph.ops.softmax import *  # noqa: F403
from opgraph.ops.stand_in import *  # noqa: F403
from opgraph.ops.suppression import *  # noqa: F403
from opgraph.ops.unique import *  # noqa: F403

if not _typing.TYPE_CHECKING:  # a type checker would take any name for an operator

    def __getattr__(name):
        if name in _registry.names():  # a user's operator, or an installed package's
            return _registry.lookup(name).inferer
        raise _errors.UnknownNameError(f"ops has no operator {name!r}{_errors.suggest(name, _registry.names())}")
