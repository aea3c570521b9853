"""One checkpoint that is spread over several nodes' folders, given as several PATHs."""

import posixpath
import re

from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.discovery.survey import Candidate, Survey

_FIRST_RANK = re.compile(r"\.metadata|(?:bf16_)?zero_pp_rank_0_mp_rank_00_.*|.*_rank_0\.pt")
_TAIL = 4096


def join_nodes(surveys: list[Survey]) -> None:
    """Make the parts of one checkpoint one candidate, which each of their surveys then holds."""
    places: dict[tuple[object, ...], list[Candidate]] = {}
    for survey in surveys:
        for index, part in enumerate(survey.candidates):
            if part.layout not in ("deepspeed", "dcp", "dtensor-ranks", "hub-shards") or survey.folder is None:
                continue
            inside = posixpath.relpath(part.path, survey.folder.path)
            alike = places.setdefault((names.group_of(next(iter(part.sources))), inside), [])
            if whole := next((other for other in alike if _fit_together(other, part)), None):
                survey.candidates[index] = _absorb(whole, part)
            else:
                alike.append(part)


def _fit_together(whole: Candidate, part: Candidate) -> bool:
    if any(folder.identity == part.folders[0].identity for folder in whole.folders):
        return True
    # With node-local storage every node writes a model file of its own, which need not be the same bytes.
    shared = [name for name in part.sources if name in whole.sources and not name.endswith("_model_states.pt")]
    adds_files = part.sources.keys() != whole.sources.keys()
    return adds_files and all(_tail(whole.sources[name]) == _tail(part.sources[name]) for name in shared)


def _tail(source: Source) -> tuple[int, bytes]:
    """A zip's last bytes hold its members' CRCs."""
    return source.size, source.read(max(0, source.size - _TAIL), min(_TAIL, source.size))


def _absorb(whole: Candidate, part: Candidate) -> Candidate:
    if all(folder.identity != part.folders[0].identity for folder in whole.folders):
        # Rank 0's node leads: only it writes `latest`, the config and the ties.
        first, second = (part, whole) if any(map(_FIRST_RANK.fullmatch, part.sources)) else (whole, part)
        whole.path, whole.folders = first.path, first.folders + second.folders
        whole.sources = second.sources | first.sources
    return whole
