"""Pooling, argmax, unique and the pooling gradient on a photograph, at two sizes, from one graph.

It needs `pip install scikit-image`.
"""

import argparse
import time

import numpy as np
from skimage import color, data, io, util

import opgraph as og
from opgraph import ops

CHANNELS = ("red", "green", "blue")


def build() -> og.Graph:
    g = og.Graph()
    image = g.input("image", "float32", ("N", 3, "H", "W"))
    window = {"kernel_size": 3, "strides": 2, "pads": 1}
    pooled, argmax = g.apply("MaxPoolWithArgmaxV2", image, name="pool", **window)
    channel, brightness = g.apply("ArgMaxWithValue", pooled, name="brightest", axis=1)
    levels, _ = g.apply("Unique", ops.Reshape()(ops.Cast(to="int32")(brightness * 255), [-1]), name="levels")
    # With a gradient of 1 for each window, this counts the windows that each pixel won.
    wins = g.apply("MaxPoolGradWithArgmaxV2", image, pooled * 0 + 1, argmax, name="wins", **window)
    g.output(channel=channel, levels=levels, wins=wins)
    return g


def read_photograph(path: str | None) -> np.ndarray:
    """As float32[1, 3, H, W], in [0, 1]."""
    try:
        pixels = util.img_as_float32(data.astronaut() if path is None else io.imread(path))
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot read {path} as an image: {str(error).splitlines()[0]}") from None
    pixels = pixels[0] if pixels.ndim == 4 else pixels  # an animation's first frame
    if pixels.ndim == 2 or pixels.shape[2] < 3:
        pixels = color.gray2rgb(np.atleast_3d(pixels)[..., 0])
    return pixels[None, :, :, :3].transpose(0, 3, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a photograph; by default, scikit-image's astronaut")
    photograph = read_photograph(parser.parse_args().image)

    g = build()
    print(g)
    exe = og.compile(g)
    for image in (photograph, photograph[:, :, ::3, ::2]):
        exe.run({"image": image})  # the first run on a machine compiles the kernels
        start = time.perf_counter()
        out = exe.run({"image": image})
        print(f"\nimage {list(image.shape)}, in {(time.perf_counter() - start) * 1e3:.1f} ms")
        print("  " + ", ".join(f"{name} {list(array.shape)}" for name, array in out.items()))
        shares = np.bincount(out["channel"].ravel(), minlength=3) / out["channel"].size
        print("  brightest channel:", ", ".join(f"{name} {share:.0%}" for name, share in zip(CHANNELS, shares)))
        print(f"  {out['levels'].size} distinct levels; {np.mean(out['wins'] > 0):.0%} of the pixels won a window")
    print(f"\nKernels of the last run:\n{exe.explain()}")


if __name__ == "__main__":
    main()
