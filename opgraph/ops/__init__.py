"""The built-in operators: attributes and rules, a module per family. Their kernels are in `backends`."""

from opgraph.ops.argmax import *  # noqa: F403
from opgraph.ops.arithmetic import *  # noqa: F403
from opgraph.ops.creation import *  # noqa: F403
from opgraph.ops.global_pooling import *  # noqa: F403
from opgraph.ops.linalg import *  # noqa: F403
from opgraph.ops.logic import *  # noqa: F403
from opgraph.ops.masking import *  # noqa: F403
from opgraph.ops.normalization import *  # noqa: F403
from opgraph.ops.padding import *  # noqa: F403
from opgraph.ops.pooling import *  # noqa: F403
from opgraph.ops.reshaping import *  # noqa: F403
from opgraph.ops.slicing import *  # noqa: F403
from opgraph.ops.unique import *  # noqa: F403
