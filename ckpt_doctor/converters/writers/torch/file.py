"""A torch file that loads under `weights_only=True` with no allowlist."""

from ckpt_doctor.analyzer.safety.releases import Release
from ckpt_doctor.converters.writers.torch.pickler import Pickler
from ckpt_doctor.converters.writers.torch.plain import make_plain
from ckpt_doctor.converters.writers.torch.zip import TorchZip
from ckpt_doctor.core.values.descent import collector_paused
from ckpt_doctor.core.values.tree import Value
from ckpt_doctor.pickles.writer import write_pickle


class TorchFile(TorchZip):
    """A tree of values as a torch file, with every tensor on the CPU. `path` is the input, for messages."""

    changes: list[str]
    """A line for each value that had to be replaced."""
    losses: list[str]
    """Those of `changes` that the program which loads the file would notice, such as a class that became its name."""

    def __init__(self, name: str, root: Value, release: Release, path: str) -> None:
        with collector_paused():
            plain, changes = make_plain(root, release, path)
            pickler = Pickler(path)
            pickle = write_pickle(pickler.rewrite(plain), path)
        self.changes = [change.text for change in changes]
        self.losses = [change.text for change in changes if not change.is_lossless]
        super().__init__(name, pickle, pickler.buffers, pickler.labels(plain))
