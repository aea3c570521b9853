"""A scenario saves a checkpoint with a real framework and says what the live model held."""

from pathlib import Path

from tests.support.ranks import run_ranks


class Scenario:
    def __init__(self, ranks, save, *, target="", **options):
        """`save(folder, **options)` runs on every rank and returns the weights. `target` is the PATH in the folder."""
        self.ranks, self.save, self.target, self.options = ranks, save, target, options

    def run(self, folder, **options):
        """The PATH to convert, and the weights that must come out."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        weights = run_ranks(self.ranks, self.save, Path(folder), **self.options | options)[0]
        return Path(folder, self.target), weights
