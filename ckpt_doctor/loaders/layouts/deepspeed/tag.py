"""The files of one tag folder, sorted by what their names say."""

from collections.abc import Sequence

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error
from ckpt_doctor.core.help import FETCH_FROM_NODE
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.file import File


class Tag:
    """The files by model-parallel rank, then by data-parallel rank. Before stage 3 the one model file is rank 0's.

    With a `sequence_parallel_size`, the `mp_rank` in a name is the sequence-parallel rank. Those ranks share one model,
    so all files are sorted under model-parallel rank 0.
    """

    def __init__(self, path: str, files: Sequence[File], sequence_parallel_size: int = 1) -> None:
        self.path, self.files, self.sequence_parallel_size = path, files, sequence_parallel_size
        self.models: dict[int, dict[int, File]] = {}
        self.optimizers: dict[int, dict[int, File]] = {}
        self.experts: dict[tuple[int, int], File] = {}
        self.layers: dict[int, File] = {}
        self.has_model_file_per_rank = False
        self.has_layer_slices = False
        self.rivals: list[tuple[File, File]] = []
        """Files that claim the same place under different names, as when two runs saved here."""
        self._optimizer_prefix = ""
        for file in files:
            self._add(file)

    def _add(self, file: File) -> None:
        name = file.source.name
        if match := names.ZERO_OPTIMIZER.fullmatch(name):
            self._optimizer_prefix = match["bf16"] or ""
            self._place(self.optimizers, int(match["mp"]), int(match["rank"]), file)
        elif match := names.ZERO_MODEL.fullmatch(name):
            if match["rank"] is not None:
                self.has_model_file_per_rank = True
                self._place(self.models, int(match["mp"]), int(match["rank"]), file)
            elif self.sequence_parallel_size > 1:
                self.models.setdefault(0, {0: file})  # Further ones are the copies of other nodes.
            else:
                self._place(self.models, int(match["mp"]), 0, file)
        elif match := names.EXPERT.fullmatch(name):
            self.experts[int(match["layer"] or 0), int(match["expert"])] = file
        elif match := names.PIPELINE_LAYER.fullmatch(name):
            self.has_layer_slices |= bool(int(match["slice"] or 0))
            self.layers[int(match["layer"])] = file

    def _place(self, files: dict[int, dict[int, File]], mp: int, rank: int, file: File) -> None:
        ranks = files.setdefault(0 if self.sequence_parallel_size > 1 else mp, {})
        if rank in ranks:
            self.rivals.append((ranks[rank], file))
        else:
            ranks[rank] = file

    def of_mp_rank(self, mp: int) -> "Tag":
        """The files of one tensor rank."""
        part = Tag(self.path, [*self.models.get(mp, {}).values(), *self.optimizers.get(mp, {}).values()])
        part._optimizer_prefix = self._optimizer_prefix
        return part

    def optimizer_name(self, mp: int, rank: int) -> str:
        return f"{self._optimizer_prefix}{self._stem(mp, rank)}_optim_states.pt"

    def model_name(self, mp: int, rank: int | None) -> str:
        """The name of a rank's model file in stage 3, or with None of the one model file of the earlier stages."""
        if rank is None:
            return f"mp_rank_{mp:02}_model_states.pt"
        return f"{self._stem(mp, rank)}_model_states.pt"

    def _stem(self, mp: int, rank: int) -> str:
        if self.sequence_parallel_size > 1:
            mp = rank % self.sequence_parallel_size
        return f"zero_pp_rank_{rank}_mp_rank_{mp:02}"

    def missing(self, file_names: list[str], holding: str, help: str = FETCH_FROM_NODE) -> Finding:
        """The error for absent files. `holding` says what was in them."""
        what = f"{listed(fold_numbers(file_names))} {'is' if len(file_names) == 1 else 'are'} missing"
        return error(Code.MISSING_FILE, f"{self.path}/{file_names[0]}", f"{what}, with {holding}", help)
