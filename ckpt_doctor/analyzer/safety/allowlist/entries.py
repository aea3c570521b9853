"""Which of the names that the files need go into the code, which as stand-ins, and which stay out."""

import keyword
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from ckpt_doctor.analyzer.safety.aliases import importable
from ckpt_doctor.analyzer.safety.calls import GETATTR, LOAD_FROM_BYTES, outermost
from ckpt_doctor.analyzer.safety.judge import DCP_FORMATS, Judge, PickleFacts, rewrite_help
from ckpt_doctor.analyzer.safety.releases import Release
from ckpt_doctor.analyzer.safety.risk.assessment import Lookup, Risk
from ckpt_doctor.analyzer.safety.risk.known import known
from ckpt_doctor.analyzer.safety.verdict.rules import LOADS, NEEDS_ALLOWLIST
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, error
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.formats.file import File
from ckpt_doctor.pickles.nodes import Global

_LONGEST_NAME = 500


@dataclass
class Entries:
    imported: set[Global] = field(default_factory=set)
    stand_ins: dict[Global, str] = field(default_factory=dict)
    """Each with the source text of its base class."""
    lookups: set[Lookup] = field(default_factory=set)
    """All that the narrowed getattr may fetch."""
    untrusted: set[Global] = field(default_factory=set)
    refused: dict[Global, str] = field(default_factory=dict)
    """Never emitted, each with the reason."""

    @property
    def allowed(self) -> set[Global]:
        return self.imported | self.stand_ins.keys() | ({GETATTR} if self.lookups else set())


def choose_entries(files: list[File], judge: Judge, *, stand_ins: bool) -> Entries:
    cases = {judge.case(file): None for file in files}
    # The list holds for the whole process, so one file's abuse of a name takes it away from all.
    dangerous = {name for case in cases for name, use in case.uses.items() if use.risk is Risk.DANGEROUS}
    untrusted = {name for case in cases for name, use in case.uses.items() if use.risk and not judge.trusts(name, case)}
    needy = {judge.case(file): needs for file in files if (needs := judge.verdict(file).needs)}
    plan = Entries()
    needed = {name for needs in needy.values() for name in needs}
    for name in sorted(needed, key=lambda name: name == GETATTR):  # It depends on what else is allowed.
        users = [case for case, needs in needy.items() if name in needs]
        is_stranger = str(outermost(name)) in untrusted and not known(name)
        may_stand_in = stand_ins and (is_stranger or not _comes_with_torch(name))
        if str(name) in dangerous or name == LOAD_FROM_BYTES:
            plan.refused[name] = "dangerous"
        elif not _is_identifier(name):
            plan.refused[name] = "not a name that Python can import"
        elif name == GETATTR:
            _narrow_getattr(plan, users, judge.release, is_trusted=str(name) not in untrusted)
        elif may_stand_in and (base := _base(name, users)):
            plan.stand_ins[name] = base
        elif str(name) in untrusted:
            plan.untrusted.add(name)
        else:
            plan.imported.add(name)
    return plan


def _narrow_getattr(plan: Entries, users: list[PickleFacts], release: Release, *, is_trusted: bool) -> None:
    lookups = {lookup for case in users for lookup in case.assessment.lookups}
    allowed = plan.allowed

    def is_permitted(lookup: Lookup) -> bool:
        root = outermost(lookup.owner)
        return root in plan.stand_ins or (
            (root in allowed or release.allows(str(root))) and (is_trusted or lookup.is_known)
        )

    if not (lookups and all(_is_identifier(lookup.result) for lookup in lookups)):
        plan.refused[GETATTR] = "it fetches nothing that Python can spell"
    elif all(map(is_permitted, lookups)):
        plan.lookups = lookups
    else:
        plan.untrusted.add(GETATTR)


def _is_identifier(name: Global) -> bool:
    """ASCII only: Python folds other letters into it, so that a look-alike of `os` would import the real one."""
    text = str(name)
    parts = text.split(".")
    is_plain = len(text) <= _LONGEST_NAME and text.isascii() and name.module != "__future__"
    return is_plain and all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)


def _comes_with_torch(name: Global) -> bool:
    package = importable(name).module.partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


def _base(name: Global, users: list[PickleFacts]) -> str | None:
    """What a stand-in must derive from. None if only the real class would do."""
    if any(name in case.assessment.indispensable for case in users):
        return None
    for case in users:
        if name in case.assessment.tensor_classes:
            return "torch.Tensor"
        if name in case.assessment.bases:
            return case.assessment.bases[name]
        if name in case.demands.keyed:
            return "dict"
        if name in case.demands.appended:
            return "list"
    return "object"


def is_covered(file: File, plan: Entries, judge: Judge) -> bool:
    """Whether the file loads with the plan's code, doing nothing that the user has not agreed to."""
    case, verdict, allowed = judge.case(file), judge.verdict(file), plan.allowed
    return (
        verdict.name in (LOADS, NEEDS_ALLOWLIST)
        and verdict.needs <= allowed
        and all(
            name in allowed or (use.risk is Risk.UNKNOWN and judge.trusts(str(name), case))
            for name, use in case.assessment.uses.items()
            if use.risk
        )
    )


def shortfalls(file: File, plan: Entries, judge: Judge) -> Iterator[Finding]:
    """For a file that is not covered."""
    verdict = judge.verdict(file)
    yield from judge.risk_findings(file)
    if file.format in DCP_FORMATS and not file.errors:
        message = "it is part of a distributed checkpoint, which torch.load does not open"
        yield error(
            Code.NOT_ALLOWLISTED, file.path, message, Help("join it", command("convert", file.path, "--to", "torch"))
        )
    elif verdict.name != NEEDS_ALLOWLIST:
        yield from file.errors
        yield from judge.verdict_findings(file, verdict)
    elif missing := sorted(map(str, verdict.needs - plan.allowed)):
        message = f"the code leaves out {listed(missing, 3)}, which it needs"
        yield error(Code.NOT_ALLOWLISTED, file.path, message, rewrite_help(file.path, judge.release))
