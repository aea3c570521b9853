"""The files of one tag folder, sorted by what their names say."""

from collections.abc import Iterable

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error
from ckpt_doctor.core.help import FETCH_FROM_NODE
from ckpt_doctor.core.text import fold_numbers, listed
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.file import File


class Tag:
    """Keys are model-parallel ranks, then data-parallel ranks. Before stage 3 there is one model file, as rank 0."""

    def __init__(self, path: str, files: Iterable[File]) -> None:
        self.path = path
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
            self._place(self.optimizers.setdefault(int(match["mp"]), {}), int(match["rank"]), file)
        elif match := names.ZERO_MODEL.fullmatch(name):
            self.has_model_file_per_rank |= match["rank"] is not None
            self._place(self.models.setdefault(int(match["mp"]), {}), int(match["rank"] or 0), file)
        elif match := names.EXPERT.fullmatch(name):
            self.experts[int(match["layer"] or 0), int(match["expert"])] = file
        elif match := names.PIPELINE_LAYER.fullmatch(name):
            self.has_layer_slices |= bool(int(match["slice"] or 0))
            self.layers[int(match["layer"])] = file

    def _place(self, ranks: dict[int, File], rank: int, file: File) -> None:
        if ranks.setdefault(rank, file) is not file:
            self.rivals.append((ranks[rank], file))

    def optimizer_name(self, mp: int, rank: int) -> str:
        return f"{self._optimizer_prefix}zero_pp_rank_{rank}_mp_rank_{mp:02}_optim_states.pt"

    def model_name(self, mp: int, rank: int | None) -> str:
        return f"{'' if rank is None else f'zero_pp_rank_{rank}_'}mp_rank_{mp:02}_model_states.pt"

    def missing(self, file_names: list[str], holding: str, help: str = FETCH_FROM_NODE) -> Finding:
        what = f"{listed(fold_numbers(file_names))} {'is' if len(file_names) == 1 else 'are'} missing"
        return error(Code.MISSING_FILE, f"{self.path}/{file_names[0]}", f"{what}, with {holding}", help)
