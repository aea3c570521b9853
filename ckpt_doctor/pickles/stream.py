"""Pickles that lie back to back in a file, whose lengths show only when they are parsed."""

from collections.abc import Callable

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.io.sources import Reader
from ckpt_doctor.core.limits import limit, over_limit
from ckpt_doctor.pickles.nodes import Pickle
from ckpt_doctor.pickles.reader import read_pickle


class PickleStream:
    def __init__(
        self,
        reader: Reader,
        start: int,
        stop: int,
        window: int = 1 << 16,
        read: Callable[[bytes, str, int], Pickle] = read_pickle,
    ) -> None:
        self.position, self.stop = start, stop
        self._reader, self._window, self._read = reader, window, read
        self._held, self._held_from = b"", start

    def next(self) -> Pickle:
        path = self._reader.source.path
        while True:
            ahead = self._held_from + len(self._held) - self.position
            if ahead > 0 or self.position >= self.stop:
                pickle = self._read(self._held, path, self.position - self._held_from)
                if not pickle.fault or pickle.fault.code != Code.TRUNCATED or self.position + ahead >= self.stop:
                    self.position = self._held_from + pickle.end
                    return pickle
                if ahead >= limit("pickle-bytes"):
                    pickle.fault = over_limit("pickle-bytes", path, "the pickle is too long").finding
                    return pickle
            length = min(max(self._window, 4 * ahead), self.stop - self.position, limit("pickle-bytes"))
            self._held = b""
            self._held, self._held_from = self._reader.read(self.position, length), self.position

    def take(self, length: int) -> bytes:
        data = self._reader.read(self.position, length)
        self.position += length
        return data
