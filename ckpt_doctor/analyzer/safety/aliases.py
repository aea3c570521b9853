"""One object has several names: the file's, the one that torch looks up, and today's."""

import sys
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from functools import lru_cache

from ckpt_doctor.pickles.nodes import Global

# torch undoes only these of the Python 2 spellings that protocol 2 writes.
TORCH_PAIRS = {
    pair: NAME_MAPPING[pair]
    for module, names in {
        "__builtin__": "xrange unicode basestring long unichr reduce intern",
        "itertools": "izip imap ifilter ifilterfalse izip_longest",
        "UserDict": "IterableUserDict UserDict",
        "UserList": "UserList",
        "UserString": "UserString",
        "exceptions": "StandardError",
    }.items()
    for pair in ((module, name) for name in names.split())
}
_PYTHON2_MODULES = "__builtin__ copy_reg Queue repr _abcoll UserDict UserList UserString whichdb StringIO cStringIO"
TORCH_MODULES = {module: IMPORT_MAPPING[module] for module in _PYTHON2_MODULES.split()}
_MOVED = {
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
    "pathlib._local": "pathlib",
}


@lru_cache(maxsize=4096)
def as_torch_spells(name: Global) -> Global:
    """The name that torch looks up in its allowlist."""
    return Global(*TORCH_PAIRS.get((name.module, name.name), (TORCH_MODULES.get(name.module, name.module), name.name)))


def is_python2_spelling(name: Global) -> bool:
    return (name.module, name.name) in NAME_MAPPING or name.module in IMPORT_MAPPING


@lru_cache(maxsize=4096)
def importable(name: Global) -> Global:
    """The spelling that imports under any Python 3 and either numpy."""
    module = _MOVED.get(name.module) or IMPORT_MAPPING.get(name.module, name.module)
    return Global(*NAME_MAPPING.get((name.module, name.name), (module, name.name)))


def comes_with_torch(name: Global) -> bool:
    """Whether it is of Python, numpy or torch, which are there wherever torch.load runs."""
    package = importable(name).module.partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names
