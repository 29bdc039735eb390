"""Reads back the files that the script wrote, each by its format, so that they compare by content."""

import bz2
import gc
import gzip
import hashlib
import io
import json
import lzma
import os
import pickle
import re
import sqlite3
import sys
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from speedgap.diagnosis.child.contents import Reader
from speedgap.diagnosis.containment import written_paths
from speedgap.diagnosis.records import Form, Leaves

_LARGEST_BYTES = 2**31
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_SHARD = re.compile(r"\.data-\d+-of-\d+$")  # of a TensorFlow checkpoint, which is read through its index
# What libraries keep for themselves is no result, and a fix may well change it.
_CACHES = re.compile(r"/(__pycache__|\.cache|\.triton|\.nv|\.keras|Library/Caches|torchinductor_[^/]*)/")


def _torch(content: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(content), weights_only=False)


def _archive(content: bytes) -> Any:
    """Such as `np.savez`, `torch.save` and Keras write."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    if any(name.endswith("/data.pkl") for name in archive.namelist()):
        return _torch(content)
    return {name: _parsed(archive.read(name)) for name in sorted(archive.namelist())}


def _numpy(content: bytes) -> Any:
    import numpy as np

    return np.load(io.BytesIO(content), allow_pickle=True)


def _pickles(content: bytes) -> Any:
    """One, or several in a row."""
    if b"joblib.numpy_pickle" in content[:65536]:
        import joblib

        return joblib.load(io.BytesIO(content))
    file, values = io.BytesIO(content), []
    while file.tell() < len(content):
        values.append(pickle.load(file))
    return values


def _image(content: bytes) -> Any:
    import numpy as np
    from PIL import Image, ImageSequence

    # As floats, since rounding may move a pixel by one level.
    frames = ImageSequence.Iterator(Image.open(io.BytesIO(content)))
    return [np.asarray(frame.convert("RGBA") if frame.mode == "P" else frame, np.float32) for frame in frames]


def _hdf5(content: bytes) -> Any:
    import h5py

    arrays: OrderedDict[str, Any] = OrderedDict()
    with h5py.File(io.BytesIO(content)) as file:
        file.visititems(lambda name, x: arrays.update({name: x[()]} if isinstance(x, h5py.Dataset) else {}))
    return arrays


def _safetensors(content: bytes) -> Any:
    from safetensors.numpy import load

    return OrderedDict(sorted(load(content).items()))


def _parquet(content: bytes) -> Any:
    import pandas as pd

    return pd.read_parquet(io.BytesIO(content))


def _matlab(content: bytes) -> Any:
    from scipy.io import loadmat

    return {name: value for name, value in loadmat(io.BytesIO(content)).items() if name != "__header__"}


def _sqlite(content: bytes) -> Any:
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(content)
        return "\n".join(database.iterdump())


def _pdf(content: bytes) -> Any:
    """Only what is drawn, without the date."""
    streams = re.findall(rb">>\s*stream\r?\n(x.*?)endstream", content, re.DOTALL)
    return [_parsed(zlib.decompress(stream)) for stream in streams] or content


def _checkpoint(index: str) -> Any:
    reader = sys.modules["tensorflow"].train.load_checkpoint(index.removesuffix(".index"))
    names = (name for name, dtype in reader.get_variable_to_dtype_map().items() if dtype.name != "string")
    return OrderedDict((name, reader.get_tensor(name)) for name in sorted(names))


# By the bytes with which each starts.
_FORMATS: dict[bytes, Callable[[bytes], Any]] = {
    rb"PK\x03\x04": _archive,
    rb"\x93NUMPY": _numpy,
    rb"\x80\x02\x8a\x0a": _torch,
    rb"\x80[\x02-\x05]": _pickles,
    rb"\x1f\x8b": lambda content: _parsed(gzip.decompress(content)),
    rb"BZh": lambda content: _parsed(bz2.decompress(content)),
    rb"\xfd7zXZ": lambda content: _parsed(lzma.decompress(content)),
    rb"\x89PNG|\xff\xd8\xff|GIF8|BM|II\*\0|MM\0\*|RIFF....WEBP": _image,
    rb"\x89HDF": _hdf5,
    rb'....\0\0\0\0\{"': _safetensors,
    rb"%PDF": _pdf,
    rb"PAR1": _parquet,
    rb"MATLAB 5": _matlab,
    rb"SQLite format 3": _sqlite,
    rb"\s*[\[{]": json.loads,
    rb"[^\0]{0,1024}+(?!\0)": bytes.decode,
}


def _parsed(content: bytes) -> Any:
    """What no reader knows is compared byte for byte."""
    for start, parse in _FORMATS.items():
        if re.match(start, content, re.DOTALL):
            with suppress(Exception):
                return parse(content)
    return content


def read_file(path: str) -> Leaves:
    if os.path.getsize(path) <= _LARGEST_BYTES:
        with suppress(Exception):
            is_checkpoint = path.endswith(".index") and "tensorflow" in sys.modules
            content = _checkpoint(path) if is_checkpoint else _parsed(Path(path).read_bytes())
            return Reader(2**16, saved=True).read(content)
    with open(path, "rb") as file:
        return {"": Form(hashlib.file_digest(file, "sha256").hexdigest())}


def written_files() -> dict[str, Leaves]:
    # A file that is never closed is still written when Python exits.
    for file in [each for each in gc.get_objects() if type(each) in _BUFFERED]:
        with suppress(ValueError, OSError):
            file.flush()
    own = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "\0")
    paths = (path for path in written_paths() if not _CACHES.search(path) and not path.startswith(own))
    return {path: read_file(path) for path in paths if not _SHARD.search(path)}
