"""The operators that onnxruntime's own tools write. `Name` here is registered as "com.microsoft::Name"."""

from opgraph import registry as _registry
from opgraph.ops.microsoft.activations import *  # noqa: F403
from opgraph.ops.microsoft.attention import *  # noqa: F403
from opgraph.ops.microsoft.block_weights import *  # noqa: F403
from opgraph.ops.microsoft.decoding import *  # noqa: F403
from opgraph.ops.microsoft.dynamic import *  # noqa: F403
from opgraph.ops.microsoft.images import *  # noqa: F403
from opgraph.ops.microsoft.normalization import *  # noqa: F403
from opgraph.ops.microsoft.products import *  # noqa: F403
from opgraph.ops.microsoft.qlinear import *  # noqa: F403
from opgraph.ops.microsoft.quantized_layers import *  # noqa: F403

# A user's own definition may take the place of any of these, say for a form that is refused here.
_registry.spares.update(kind for kind in list(globals().values()) if isinstance(kind, type))
