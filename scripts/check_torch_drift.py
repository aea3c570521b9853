"""Compares the table of torch's rules with the installed torch, and fails if they differ.

    python scripts/check_torch_drift.py

Run it from the checkout's root in any environment that has torch; ckpt-doctor need not be installed there.
Each rule is probed with a tiny harmless file, so a change of behaviour shows even where no name changed.
"""

import argparse
import collections
import io
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import torch
from torch import _weights_only_unpickler as unpickler

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ckpt_doctor.analyzer.safety.aliases import TORCH_MODULES, TORCH_PAIRS
from ckpt_doctor.analyzer.safety.releases import RELEASES
from ckpt_doctor.analyzer.safety.verdict.rules import ACCEPTED_OPCODES


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 1


class Items(list):
    pass


def failure(action, allowed=()):
    """The error's text, or None if there is none."""
    before = list(torch.serialization.get_safe_globals())
    torch.serialization.add_safe_globals(list(allowed))
    try:
        action()
    except Exception as raised:
        return str(raised)
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)
    return None


def unpickles(data, *allowed):
    return failure(lambda: unpickler.load(io.BytesIO(data)), allowed) is None


def loads(value, *allowed, name="probe.pt", **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        torch.save(value, path, **options)
        return failure(lambda: torch.load(path, weights_only=True), allowed) is None


def opens_tar():
    """An empty archive fails in any case, but for another reason where the format itself is refused."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.tar")
        tarfile.open(path, "w").close()
        return "storages" in failure(lambda: torch.load(path, weights_only=True))


def accepted_opcodes():
    def is_refused(opcode):
        return "Unsupported operand" in (failure(lambda: unpickler.load(io.BytesIO(bytes([opcode])))) or "")

    return {opcode for opcode in range(256) if not is_refused(opcode)}


def observed_rules():
    out_of_range = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False)
    registered, renames = set(unpickler._get_user_allowed_globals()), torch._utils.NAME_MAPPING.items()
    return {
        "defaults": set(unpickler._get_allowed_globals()),
        "registered": registered | {".".join(old) for old, new in renames if ".".join(new) in registered},
        "blocked_modules": set(getattr(unpickler, "_blocklisted_modules", ())),
        "opens_legacy": loads(1, _use_new_zipfile_serialization=False),
        "opens_tar_and_torchscript": opens_tar(),
        "renames_at_any_protocol": unpickles(b"c__builtin__\nfrozenset\n.", frozenset),
        "has_safe_globals_context": hasattr(torch.serialization, "safe_globals"),
        "has_named_entries": unpickles(b"\x80\x02cother\nname\n.", (argparse.Namespace, "other.name")),
        "builds_defaults": unpickles(b"\x80\x02ccollections\nCounter\n)\x81."),
        "sets_slots": loads(Slotted(), Slotted),
        "sets_items_of_anything": loads(collections.defaultdict(None, a=1), collections.defaultdict),
        "appends_to_list_subclasses": loads(Items([1]), Items),
        "goes_by_safetensors_suffix": not loads(1, name="probe.safetensors"),
        "validates_sparse_indices": not loads(out_of_range),
    }


def differences(release):
    observed = observed_rules()
    pairs = {rule: (getattr(release, rule), observed[rule]) for rule in release._fields if rule != "version"}
    pairs["opcodes"] = ACCEPTED_OPCODES, accepted_opcodes()
    # The table has the exceptions that 2.14 renames among the registered names.
    renames = {
        pair for pair in torch._utils.NAME_MAPPING.items() if pair[0][0] != "exceptions" or pair[0] in TORCH_PAIRS
    }
    pairs["renamed names"] = set(TORCH_PAIRS.items()), renames
    pairs["renamed modules"] = set(TORCH_MODULES.items()), set(torch._utils.IMPORT_MAPPING.items())
    for rule, (ours, torchs) in pairs.items():
        if ours != torchs and isinstance(ours, bool):
            yield f"{rule}: the table says {ours}, torch does {torchs}"
        elif ours != torchs:
            yield f"{rule}: only in the table {sorted(ours - torchs)}, only in torch {sorted(torchs - ours)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--row", help="the table's release to compare with; default: that of the installed torch")
    name = parser.parse_args().row or ".".join(torch.__version__.split(".")[:2])
    release = next((each for each in RELEASES if each.name == name), RELEASES[-1])
    warnings.simplefilter("ignore")
    found = list(differences(release))
    if release.name != name:
        found.insert(0, f"the table has no row for {name}; against {release.name}:")
    print("\n".join(found) or f"The row for {release.name} matches torch {torch.__version__}.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
