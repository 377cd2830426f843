"""Arrays in NumPy's files. Nothing is ever unpickled."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.errors import FeedError, OpGraphError
from opgraph.files import write_atomically

SUFFIXES = (".npy", ".npz")
_MAGIC = (b"\x93NUMPY", b"PK")


def read_arrays(path: str) -> HostArray | dict[str, HostArray]:
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith(_MAGIC):
                raise ValueError("it is not a .npy or .npz file")
            file.seek(0)
            found = np.load(file, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else {name: np.asarray(found[name]) for name in found.files}
    except Exception as error:  # a damaged file fails in NumPy, zipfile, zlib or the tokenizer, each in its own way
        raise FeedError(f"cannot read {path!r}: {getattr(error, 'strerror', None) or error}") from None


def write_arrays(path: Path, arrays: Mapping[str, HostArray]) -> None:
    """Write one array to a .npy file, or any number to a .npz. The formats lack bfloat16, so it is widened."""
    arrays = {name: x.astype(np.float32) if x.dtype == dtypes.BFLOAT16 else x for name, x in arrays.items()}
    buffer = io.BytesIO()
    if path.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise OpGraphError(
                f"cannot write {str(path)!r}: a .npy file holds one array, but there are {len(arrays)} results; "
                "use .npz, or pick one with --fetch"
            )
        np.save(buffer, next(iter(arrays.values())), allow_pickle=False)
    else:
        with zipfile.ZipFile(buffer, "w") as archive:  # np.savez would take some names for its own arguments
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array, allow_pickle=False)
    write_atomically(path, [buffer.getbuffer()])
