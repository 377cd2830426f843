"""The built-in operators: attributes and rules, a module per family. Their kernels are in `backends`."""

from opgraph.ops.arithmetic import *  # noqa: F403
from opgraph.ops.linalg import *  # noqa: F403
from opgraph.ops.logic import *  # noqa: F403
from opgraph.ops.normalization import *  # noqa: F403
from opgraph.ops.reshaping import *  # noqa: F403
from opgraph.ops.slicing import *  # noqa: F403
