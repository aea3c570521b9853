"""Which of the names that the files need go into the code, which as stand-ins, and which stay out."""

import keyword
from collections.abc import Iterator
from dataclasses import dataclass, field

from ckpt_doctor.analyzer.safety.aliases import comes_with_torch
from ckpt_doctor.analyzer.safety.calls import GETATTR, LOAD_FROM_BYTES, outermost
from ckpt_doctor.analyzer.safety.judge import Judge, PickleFacts, rewrite_help
from ckpt_doctor.analyzer.safety.releases import Release
from ckpt_doctor.analyzer.safety.risk.assessment import Assessment, Lookup, Risk
from ckpt_doctor.analyzer.safety.risk.known import known
from ckpt_doctor.analyzer.safety.risk.known.arguments import is_generated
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
    """The names that the files need, sorted by how the code treats them."""

    imported: set[Global] = field(default_factory=set)
    stand_ins: dict[Global, str] = field(default_factory=dict)
    """Each with the source text of its base class."""
    lookups: set[Lookup] = field(default_factory=set)
    """All that the narrowed getattr may fetch."""
    lenient: set[Global] = field(default_factory=set)
    """The imported enums that give the plain value of a member that their library has since removed."""
    untrusted: set[Global] = field(default_factory=set)
    refused: dict[Global, str] = field(default_factory=dict)
    """Never emitted, each with the reason."""

    @property
    def allowed(self) -> set[Global]:
        return self.imported | self.stand_ins.keys() | ({GETATTR} if self.lookups else set())


def choose_entries(files: list[File], judge: Judge, *, stand_ins: bool) -> Entries:
    """Decide for each name that the files need whether it is imported, gets a stand-in or stays out."""
    dangerous, untrusted = _risky_names(files, judge)
    needs_by_facts = {}
    for file in files:
        if needs := judge.verdict(file).needs:
            needs_by_facts[judge.facts(file)] = needs
    entries = Entries()
    needed = {name for needs in needs_by_facts.values() for name in needs}
    for name in sorted(needed, key=lambda name: name == GETATTR):  # getattr last: it depends on what else is allowed.
        users = [facts for facts, needs in needs_by_facts.items() if name in needs]
        is_stranger = str(outermost(name)) in untrusted and not known(name)
        may_stand_in = stand_ins and (is_stranger or not comes_with_torch(name))
        if is_generated(name) and str(name) not in untrusted:
            may_stand_in = True
        if str(name) in dangerous or name == LOAD_FROM_BYTES:
            entries.refused[name] = "dangerous"
        elif not _is_identifier(name):
            entries.refused[name] = "not a name that Python can import"
        elif name == GETATTR:
            _narrow_getattr(entries, users, judge.release, is_trusted=str(name) not in untrusted)
        elif may_stand_in and (base := _base(name, users)):
            entries.stand_ins[name] = base
        elif str(name) in untrusted:
            entries.untrusted.add(name)
        else:
            entries.imported.add(name)
    entries.lenient = entries.imported & _changeable_enums([facts.assessment for facts in needs_by_facts])
    return entries


def _changeable_enums(assessments: list[Assessment]) -> set[Global]:
    """The enums of libraries that the files only call with a string, so that a function can take their place."""
    called = {name for each in assessments for name in each.text_enums if not comes_with_torch(name)}
    kept = {name for each in assessments for name in each.loose}
    return called - kept - {lookup.owner for each in assessments for lookup in each.lookups}


def _risky_names(files: list[File], judge: Judge) -> tuple[set[str], set[str]]:
    """The names that are dangerous, and those that are risky and not trusted.

    An allowlist holds for the whole process, so one file's abuse of a name takes it away from all.
    """
    dangerous, untrusted = set(), set()
    for facts in {judge.facts(file) for file in files}:
        for name, use in facts.uses.items():
            if use.risk is Risk.DANGEROUS:
                dangerous.add(name)
            if use.risk and not judge.trusts(name, facts):
                untrusted.add(name)
    return dangerous, untrusted


def _narrow_getattr(entries: Entries, users: list[PickleFacts], release: Release, *, is_trusted: bool) -> None:
    """Allow a getattr that makes only the files' own lookups, if each of them is permitted."""
    lookups = {lookup for facts in users for lookup in facts.assessment.lookups}
    allowed = entries.allowed

    def is_permitted(lookup: Lookup) -> bool:
        root = outermost(lookup.owner)
        if root in entries.stand_ins:
            return True
        is_owner_allowed = root in allowed or release.allows(str(root))
        return is_owner_allowed and (is_trusted or lookup.is_known)

    if not (lookups and all(_is_identifier(lookup.result) for lookup in lookups)):
        entries.refused[GETATTR] = "it fetches nothing that Python can spell"
    elif all(map(is_permitted, lookups)):
        entries.lookups = lookups
    else:
        entries.untrusted.add(GETATTR)


def _is_identifier(name: Global) -> bool:
    """Whether the name can be written in an import statement.

    Only ASCII counts: Python folds other letters into it, so that a look-alike of `os` would import the real one.
    """
    text = str(name)
    parts = text.split(".")
    is_plain = len(text) <= _LONGEST_NAME and text.isascii() and name.module != "__future__"
    return is_plain and all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)


def _base(name: Global, users: list[PickleFacts]) -> str | None:
    """What a stand-in must derive from. None if only the real class would do."""
    if any(name in facts.assessment.indispensable for facts in users):
        return None
    for facts in users:
        if name in facts.assessment.tensor_classes:
            return "torch.Tensor"
        if name in facts.assessment.bases:
            return facts.assessment.bases[name]
        if name in facts.demands.keyed:
            return "dict"
        if name in facts.demands.appended:
            return "list"
    return "object"


def is_covered(file: File, entries: Entries, judge: Judge) -> bool:
    """Whether the file loads with the code for `entries`, doing nothing that the user has not agreed to."""
    facts, verdict, allowed = judge.facts(file), judge.verdict(file), entries.allowed
    return (
        verdict.name in (LOADS, NEEDS_ALLOWLIST)
        and verdict.needs <= allowed
        and all(
            name in allowed or (use.risk is Risk.UNKNOWN and judge.trusts(str(name), facts))
            for name, use in facts.assessment.uses.items()
            if use.risk
        )
    )


def shortfalls(file: File, entries: Entries, judge: Judge) -> Iterator[Finding]:
    """The findings that say why the code does not make this file load."""
    verdict = judge.verdict(file)
    yield from judge.risk_findings(file)
    if judge.facts(file).format.is_distributed and not file.errors:
        message = "it is part of a distributed checkpoint, which torch.load does not open"
        yield error(
            Code.NOT_ALLOWLISTED, file.path, message, Help("join it", command("convert", file.path, "--to", "torch"))
        )
    elif verdict.name != NEEDS_ALLOWLIST:
        yield from file.errors
        yield from judge.verdict_findings(file, verdict)
    elif missing := sorted(map(str, verdict.needs - entries.allowed)):
        message = f"the code leaves out {listed(missing, 3)}, which it needs"
        yield error(Code.NOT_ALLOWLISTED, file.path, message, rewrite_help(file.path, judge.release))
