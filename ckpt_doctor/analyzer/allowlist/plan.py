"""Which of the names that the files need go into the code, which as stand-ins, and which stay out."""

import keyword
import sys
from dataclasses import dataclass, field

from ckpt_doctor.analyzer.risk.assessment import Lookup, Risk
from ckpt_doctor.analyzer.risk.calls import GETATTR, LOAD_FROM_BYTES
from ckpt_doctor.analyzer.risk.spelling import importable
from ckpt_doctor.analyzer.weights_only.judge import Case, Judge
from ckpt_doctor.loaders.file import File
from ckpt_doctor.pickles.nodes import Global

_LONGEST_NAME = 500


@dataclass
class Plan:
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


def make_plan(files: list[File], judge: Judge, *, stand_ins: bool) -> Plan:
    cases = {judge.case(file): None for file in files}
    # The list holds for the whole process, so one file's abuse of a name takes it away from all.
    dangerous = {name for case in cases for name, use in case.uses.items() if use.risk is Risk.DANGEROUS}
    untrusted = {name for case in cases for name, use in case.uses.items() if use.risk and not judge.trusts(name, case)}
    needy = {judge.case(file): needs for file in files if (needs := judge.verdict(file).needs)}
    plan = Plan()
    for name in {name for needs in needy.values() for name in needs} - {GETATTR}:
        users = [case for case, needs in needy.items() if name in needs]
        outermost = Global(name.module, name.name.partition(".")[0])
        is_untrusted = str(name) in untrusted
        if str(name) in dangerous or name == LOAD_FROM_BYTES:
            plan.refused[name] = "dangerous"
        elif not _is_identifier(name):
            plan.refused[name] = "not a name that Python can import"
        elif (
            stand_ins and (not _comes_with_torch(name) or str(outermost) in untrusted) and (base := _base(name, users))
        ):
            plan.stand_ins[name] = base
        elif is_untrusted:
            plan.untrusted.add(name)
        else:
            plan.imported.add(name)
    lookups = {lookup for case, needs in needy.items() if GETATTR in needs for lookup in case.assessment.lookups}
    if str(GETATTR) in dangerous and any(GETATTR in needs for needs in needy.values()):
        plan.refused[GETATTR] = "dangerous"
    elif lookups:
        _narrow_getattr(plan, lookups, is_trusted=str(GETATTR) not in untrusted, judge=judge)
    return plan


def _narrow_getattr(plan: Plan, lookups: set[Lookup], *, is_trusted: bool, judge: Judge) -> None:
    allowed = plan.allowed

    def is_at_hand(name: Global) -> bool:
        root = Global(name.module, name.name.partition(".")[0])
        return root in allowed or judge.release.allows(str(root))

    if not all(_is_identifier(lookup.result) for lookup in lookups):
        plan.refused[GETATTR] = "it fetches a name that Python cannot spell"
    elif all(is_at_hand(k.owner) and (is_trusted or k.is_known or k.owner in plan.stand_ins) for k in lookups):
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


def _base(name: Global, users: list[Case]) -> str | None:
    """What a stand-in must derive from. None if only the real class would do."""
    for case in users:
        if name in case.assessment.tensor_classes:
            rebuild = case.assessment.tensor_classes[name]
            return None if rebuild is None or rebuild.name == "_rebuild_wrapper_subclass" else "torch.Tensor"
        if name in case.demands.keyed:
            return "dict"
        if name in case.demands.appended:
            return "list"
    return "object"
