"""Files that no ordinary program saves."""

import io
import zipfile

import torch


class Calls:
    """Pickles as a call of `function`, whose result then gets `state`."""

    def __init__(self, function, *args, state=None):
        self.reduced = function, args, state

    def __reduce__(self):
        return self.reduced


def saved(value, path, **options):
    torch.save(value, path, **options)
    return path


def saved_bytes(value, **options):
    return saved(value, io.BytesIO(), **options).getvalue()


def zipped(pickle, path):
    """A torch file around these very opcodes."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle)
        archive.writestr("archive/version", "3\n")
    return path


def text(value):
    data = str(value).encode()
    return b"X" + len(data).to_bytes(4, "little") + data
