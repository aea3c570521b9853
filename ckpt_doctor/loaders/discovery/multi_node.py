"""One checkpoint that is spread over several nodes' folders, given as several PATHs."""

import re

from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.loaders.discovery.registry import set_of
from ckpt_doctor.loaders.discovery.survey import Candidate, Survey

_TAIL = 4096


def join_nodes(surveys: list[Survey]) -> None:
    """Make the parts of one checkpoint one candidate, which each of their surveys then holds."""
    places: dict[tuple[object, ...], list[Candidate]] = {}
    for survey in surveys:
        for index, part in enumerate(survey.candidates):
            if not part.layout.spans_nodes or survey.folder is None:
                continue
            inside = "" if part.path == survey.folder.path else part.path.removeprefix(survey.folder.join(""))
            alike = places.setdefault((set_of(next(iter(part.sources))), inside), [])
            if whole := next((other for other in alike if _fit_together(other, part)), None):
                survey.candidates[index] = _absorb(whole, part)
            else:
                alike.append(part)


def _fit_together(whole: Candidate, part: Candidate) -> bool:
    if any(folder.identity == part.folders[0].identity for folder in whole.folders):
        return True
    own = part.layout.on_every_node
    shared = [name for name in part.sources if name in whole.sources and not re.fullmatch(own, name)]
    adds_files = part.sources.keys() != whole.sources.keys()
    return adds_files and all(_tail(whole.sources[name]) == _tail(part.sources[name]) for name in shared)


def _tail(source: Source) -> tuple[int, bytes]:
    """The size and the last bytes, which in a zip hold the CRCs of all members."""
    return source.size, source.read(max(0, source.size - _TAIL), min(_TAIL, source.size))


def _absorb(whole: Candidate, part: Candidate) -> Candidate:
    if all(folder.identity != part.folders[0].identity for folder in whole.folders):
        # Rank 0's node leads: only it writes `latest`, the config and the ties.
        is_first = any(re.fullmatch(part.layout.on_first_node, name) for name in part.sources)
        first, second = (part, whole) if is_first else (whole, part)
        whole.path, whole.folders = first.path, first.folders + second.folders
        whole.sources = second.sources | first.sources
    return whole
