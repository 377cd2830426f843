"""Arrays in NumPy's files. Nothing is ever unpickled."""

from __future__ import annotations

import io
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.errors import FeedError, OpGraphError
from opgraph.files import write_atomically

SUFFIXES = (".npy", ".npz")
_MAGIC = (b"\x93NUMPY", b"PK")
_LONGEST_KEY = 2**16 - 1  # bytes


def read_arrays(path: str) -> HostArray | dict[str, HostArray]:
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith(_MAGIC):
                raise ValueError("it is not a .npy or .npz file")
            file.seek(0)
            found = np.load(file, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return found
            if len(set(found.files)) < len(found.files):
                raise ValueError("it holds two arrays of one name")
            return {name: np.asarray(found[name]) for name in found.files}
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
            for key, array in zip(_keys(path, arrays), arrays.values()):
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    np.save(file, array, allow_pickle=False)
    write_atomically(path, [buffer.getbuffer()])


def key_of(name: str) -> str:
    """Return a value's key in a .npz. A zip archive would cut the name at a NUL."""
    return name.replace("\0", "\\x00")


def _keys(path: Path, names: Iterable[str]) -> list[str]:
    keys = list(map(key_of, names))
    counts = Counter([*keys, *(f"{key}.npy" for key in keys)])  # NumPy finds an array by either
    for key in keys:
        if counts[key] > 1:
            raise OpGraphError(f"cannot write {str(path)!r}: two results would have the same key, {key!r}; use --fetch")
        if len(f"{key}.npy".encode()) > _LONGEST_KEY:
            raise OpGraphError(f"cannot write {str(path)!r}: the name {key!r:.80}... is too long for a zip archive")
    return keys
