"""The operator: its rule and its gradient."""

import opgraph as og


@og.register_op("Sparsemax")
class Sparsemax(og.Primitive):
    """The probabilities nearest to x along an axis: max(x - t, 0), with the t that makes them sum to 1.

    As in Softmax, -inf masks an entry, and a row is NaN if it holds NaN or +inf, or only -inf.
    """

    axis: int = -1

    dtypes = {"x": og.dtypes.FLOATS}

    def infer_shape(self, ctx, x):
        ctx.axis(self.axis, x)
        return x.shape

    def grad(self, g, dy, y, x):
        """Among the entries above 0, dy less its mean over them. Elsewhere 0."""

        def total(value):
            return g.apply("ReduceSum", value, [self.axis], keepdims=1)

        kept = y > 0
        count = g.apply("Max", total(g.apply("CastLike", kept, y)), 1)
        return g.apply("Where", kept, dy - total(g.apply("Where", kept, dy, 0)) / count, 0)
