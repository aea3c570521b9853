"""The optimizer's moments by parameter name. They are partitioned exactly as the masters are."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from ckpt_doctor.core.findings import corrupt
from ckpt_doctor.core.io.storages import Storage
from ckpt_doctor.core.tensors.recipes import AnyTensor, LazyPieces, Piece, Run, Tensor

Partition = tuple[Tensor, Mapping[str, Tensor]]
"""One rank's flat masters of one group, and the flat moments beside them by their name in the optimizer."""
_Places = dict[Storage, list[tuple[Run, Run]]]
"""For each storage of masters: each partition in it, with the run of one moment."""


def named_moments(weights: Mapping[str, AnyTensor], partitions: Iterable[Partition]) -> dict[str, Tensor]:
    """Each moment of each master among the weights, as `name.exp_avg`. Its pieces are found when it is read."""
    places: dict[str, _Places] = {}
    examples: dict[str, Tensor] = {}
    for masters, moments in partitions:
        for slot, moment in moments.items():
            own, theirs = masters.runs(), moment.runs()
            if (
                own
                and theirs
                and moment.numel >= masters.numel
                and examples.setdefault(slot, moment).stored == moment.stored
            ):
                places.setdefault(slot, {}).setdefault(own[0].storage, []).append((own[0], theirs[0]))
    named = {}
    for name, master in weights.items():
        if not isinstance(master, Tensor) or not master.pieces or not master.is_made_of_runs:
            continue
        for slot, where in places.items():
            if all(piece.storage in where for piece in (master.pieces[0], master.pieces[-1])):
                pieces = LazyPieces(master.shape, partial(_moved, master.pieces, where))
                named[f"{name}.{slot}"] = Tensor(examples[slot].dtype, master.shape, pieces, examples[slot].stored)
    return named


def _moved(pieces: Sequence[Piece], places: _Places) -> list[Run]:
    """The runs of a master, each moved to the same place in the moment's partition."""
    runs = []
    for run in pieces:
        assert isinstance(run, Run)
        for masters, moment in places.get(run.storage, ()):
            if masters.offset <= run.offset < masters.offset + masters.length:
                runs.append(run._replace(storage=moment.storage, offset=moment.offset + run.offset - masters.offset))
                break
        else:
            raise corrupt(run.storage.source.path, "its optimizer lacks a moment that the other ranks have")
    return runs
