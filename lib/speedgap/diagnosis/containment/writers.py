"""Which arguments of which functions are paths, and what each does to its file."""

import os
from collections.abc import Callable
from typing import Any

# Position, keyword, and the method of `Shadow` that translates it, or a function of the call that names one.
Access = tuple[int, str, str | Callable[..., str]]
Table = dict[str, tuple[Access, ...] | None]  # None marks a function that deletes its first argument


def _by_mode(file: Any = None, mode: Any = "r", *args: Any, **options: Any) -> str:
    if options.get("opener") and os.path.isdir(file):
        return "read"  # `tempfile` names only the folder, and its opener makes the file
    mode = os.fsdecode(mode)
    if "x" in mode or "-" in mode:
        return "create"
    return "overwrite" if "w" in mode else "update" if "a" in mode or "+" in mode else "read"


def _by_flags(path: Any, flags: int, *args: Any, **options: Any) -> str:
    if flags & os.O_EXCL and flags & os.O_CREAT:
        return "create"
    if flags & os.O_TRUNC:
        return "overwrite"
    return "update" if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else "read"


def _by_links(following: str, staying: str) -> Callable[..., str]:
    return lambda *args, follow_symlinks=True, **options: following if follow_symlinks else staying


def _first(how: str | Callable[..., str], name: str = "path") -> tuple[Access, ...]:
    return ((0, name, how),)


def _second(how: str, name: str = "path") -> tuple[Access, ...]:
    return ((1, name, how),)


_RENAME = ((0, "src", "move"), (1, "dst", "target"))

PYTHON: dict[str, Table] = {
    "io": {"open": _first(_by_mode, "file")},
    "shutil": {"rmtree": None},
    "os": {
        "open": _first(_by_flags),
        **dict.fromkeys(("stat", "access", "listxattr", "getxattr"), _first(_by_links("read", "entry"))),
        "chdir": _first("read"),
        **dict.fromkeys(("lstat", "readlink"), _first("entry")),
        **dict.fromkeys(
            ("chmod", "chown", "truncate", "utime", "setxattr", "removexattr"),
            _first(_by_links("update", "update_entry")),
        ),
        **dict.fromkeys(("mkdir", "mkfifo"), _first("create")),
        **dict.fromkeys(("remove", "unlink", "rmdir")),
        **dict.fromkeys(("rename", "replace"), _RENAME),
        "link": ((0, "src", "update"), (1, "dst", "create")),
        "symlink": _second("create", "dst"),
    },
}

# Libraries that open files in native code.
WRITERS: dict[str, Table] = {
    "torch": {"serialization._open_zipfile_writer_file.__init__": _second("write", "name")},
    "torch.jit._script": {"RecursiveScriptModule.save": _second("write", "f")},
    "torch.jit._serialization": {"save": _second("write", "f"), "load": _first("read", "f")},
    "torch.jit._trace": {"TracedModule.save": _second("write", "f")},
    "torch.profiler.profiler": {"_KinetoProfile.export_chrome_trace": _second("write")},
    "safetensors.torch": {"save_file": _second("write", "filename"), "load_file": _first("read", "filename")},
    "safetensors.numpy": {"save_file": _second("write", "filename"), "load_file": _first("read", "filename")},
    "h5py._hl.files": {"make_fid": _first(_by_mode, "name")},
    "cv2": {"imwrite": _first("write", "filename"), "imread": _first("read", "filename")},
    "pyarrow.parquet.core": {"ParquetWriter.__init__": _second("write", "where")},
    "tensorflow.python.lib.io._pywrap_file_io": {
        "WritableFile": _first(_by_mode),
        **dict.fromkeys(("BufferedInputStream", "FileExists", "IsDirectory", "Stat"), _first("read")),
        "GetChildren": _first("read"),
        "GetMatchingFiles": _first("pattern"),
        **dict.fromkeys(("CreateDir", "RecursivelyCreateDir"), _first("tree")),
        **dict.fromkeys(("DeleteFile", "DeleteRecursively")),
        "RenameFile": _RENAME,
        "CopyFile": ((0, "src", "read"), (1, "dst", "write")),
    },
    "tensorflow.python.checkpoint.checkpoint": {
        "TrackableSaver.save": _second("tree", "file_prefix"),
        "TrackableSaver.restore": _second("prefix", "save_path"),
    },
    "tensorflow.python.training.saver": {
        "Saver.save": ((2, "save_path", "tree"),),
        "Saver.restore": ((2, "save_path", "prefix"),),
    },
    "tensorflow.python.saved_model.save": {"save": _second("tree", "export_dir")},
    "tensorflow.python.saved_model.load": {"load": _first("read", "export_dir")},
    "tensorflow.python.ops.gen_io_ops": {
        "write_file": _first("tree", "filename"),
        "read_file": _first("read", "filename"),
    },
    "tensorflow.python.ops.summary_ops_v2": {"create_file_writer_v2": _first("tree", "logdir")},
    "tensorflow.python.lib.io.tf_record": {"TFRecordWriter.__init__": _second("write")},
    "tensorflow.python.data.ops.dataset_ops": {
        "DatasetV2.save": _second("tree"),
        "DatasetV2.cache": _second("tree", "filename"),
    },
}
