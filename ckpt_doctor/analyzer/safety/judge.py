"""A file's verdict and the risk of its names, as a report and findings."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from ckpt_doctor.analyzer.report import FileReport, GlobalReport
from ckpt_doctor.analyzer.safety.calls import GETATTR, LOAD_FROM_BYTES
from ckpt_doctor.analyzer.safety.releases import RELEASES, Release
from ckpt_doctor.analyzer.safety.risk.assessment import Assessment, Lookup, Risk, Use
from ckpt_doctor.analyzer.safety.risk.known import known
from ckpt_doctor.analyzer.safety.trust import trust_flags
from ckpt_doctor.analyzer.safety.verdict.demands import Demands
from ckpt_doctor.analyzer.safety.verdict.rules import (
    LOADS,
    NEEDS_ALLOWLIST,
    NEEDS_REWRITE,
    UNDETERMINED,
    UNREADABLE,
    Verdict,
    verdict_of,
)
from ckpt_doctor.analyzer.safety.verdict.sparse import SPARSE, has_stray_indices
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, corrupt, error, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.text import counted, listed, quote
from ckpt_doctor.frameworks.needed_objects import find_need
from ckpt_doctor.loaders.formats.file import File, FileFormat
from ckpt_doctor.pickles.nodes import Global, Pickle

_UNNOTICED_BY_TORCH = (Code.CHECKSUM_MISMATCH,)
_NOT_READ_TO_THE_END = (Code.OVER_LIMIT, Code.UNDETERMINED)
# torch.load was never meant to open these, so a copy that it opens is not what their owner needs.
_OTHER_LOADERS = {
    FileFormat.PICKLE: Help("open it with what wrote it, such as pickle.load or joblib.load, which restrict nothing"),
    FileFormat.TORCHSCRIPT: Help("if you trust its source, open it with torch.jit.load, which runs the code in it"),
}


class PickleFacts:
    """What follows from a file's pickles alone. Rank files that repeat a pickle share one."""

    def __init__(self, format: FileFormat, pickles: tuple[Pickle, ...], release: Release) -> None:
        self.format, self.pickles, self.release = format, pickles, release

    @cached_property
    def demands(self) -> Demands:
        return Demands(self.pickles)

    @cached_property
    def assessment(self) -> Assessment:
        """The risk of each name."""
        assessment = Assessment(self.pickles, self.release)
        for name, use in assessment.uses.items():
            # These are classes of the archive's own code, which Python never imports.
            is_own_class = self.format is FileFormat.TORCHSCRIPT and name.module.partition(".")[0] == "__torch__"
            if is_own_class and use.risk is Risk.UNKNOWN:
                use.risk = Risk.KNOWN
        return assessment

    @cached_property
    def uses(self) -> dict[str, Use]:
        """The use of each global, by its printed name. Of two globals that print alike, the riskier counts."""
        by_risk = sorted(self.assessment.uses.items(), key=lambda item: (str(item[0]), item[1].risk))
        return {str(name): use for name, use in by_risk}

    @cached_property
    def verdict(self) -> Verdict:
        verdict = verdict_of(self.format, self.demands, self.release)
        odd = [name for name, use in self.uses.items() if use.risk]
        if verdict.name == LOADS and odd:
            return Verdict(UNDETERMINED, f"it uses {listed(odd, 2)} in a way that torch.save does not")
        return verdict

    @cached_property
    def upgrade(self) -> str:
        """Words on a later release that would do better."""
        later = [each for each in RELEASES if each.version > self.release.version]
        verdicts = {each.name: verdict_of(self.format, self.demands, each).name for each in later}
        for wanted, words in ((LOADS, "loads it as it is"), (NEEDS_ALLOWLIST, "needs only an allowlist")):
            better = [release for release, verdict in verdicts.items() if verdict == wanted]
            if better and wanted != self.verdict.name:
                return f"; torch {better[0]} {words}"
        return ""

    @cached_property
    def globals(self) -> list[GlobalReport]:
        reports = []
        for name, use in self.uses.items():
            allowed = self.release.allows(name)
            where = [] if allowed and not use.risk else use.where
            reports.append(GlobalReport(name, allowed, str(use.risk), use.implicit, where))
        return reports


class Judge:
    """Judges files by the rules of one torch release, and by the patterns of names that the user trusts."""

    def __init__(self, release: Release, trust: Sequence[str] = ()) -> None:
        self.release, self._trust = release, trust
        self._facts: dict[tuple[FileFormat, tuple[Pickle, ...]], PickleFacts] = {}

    def trusting(self, patterns: Iterable[str]) -> "Judge":
        """A judge of the same release that trusts these patterns too."""
        judge = Judge(self.release, [*self._trust, *patterns])
        judge._facts = self._facts
        return judge

    def judge(self, file: File) -> tuple[FileReport, list[Finding]]:
        facts, verdict = self.facts(file), self.verdict(file)
        needs = sorted({str(name) for name in verdict.needs})
        report = FileReport(file.path, str(file.format), verdict.name, needs, facts.globals, file.source.size)
        return report, [*self.risk_findings(file), *self.verdict_findings(file, verdict)]

    def facts(self, file: File) -> PickleFacts:
        key = file.format, tuple(file.pickles)
        if key not in self._facts:
            self._facts[key] = PickleFacts(*key, self.release)
        return self._facts[key]

    def verdict(self, file: File) -> Verdict:
        """What `torch.load(weights_only=True)` does with the file."""
        faults = {finding.code for finding in file.errors}.difference(_UNNOTICED_BY_TORCH)
        if faults:
            return Verdict(UNDETERMINED if faults.issubset(_NOT_READ_TO_THE_END) else UNREADABLE)
        facts = self.facts(file)
        if not facts.format.is_pickled:
            return Verdict(LOADS)
        if facts.format.is_distributed:
            return Verdict(NEEDS_REWRITE)
        if file.torch_refuses:
            return Verdict(NEEDS_REWRITE, file.torch_refuses)
        if self.release.goes_by_safetensors_suffix and file.source.name.endswith(".safetensors"):
            return Verdict(NEEDS_REWRITE, "it is a pickle, but torch goes by its suffix and reads it as safetensors")
        if self.release.validates_sparse_indices and SPARSE in facts.demands.names and has_stray_indices(file):
            return Verdict(UNREADABLE, "a sparse tensor has indices outside its shape")
        return facts.verdict

    def trusts(self, name: str, facts: PickleFacts) -> bool:
        """Whether the user vouches for a name.

        getattr is also trusted if all that it fetches is, or comes from a trusted class of the user's.
        """
        if self.is_trusted_by_name(name):
            return True
        if name != str(GETATTR):
            return False
        fetched = [lookup for lookup in facts.assessment.lookups if not lookup.is_known]
        return bool(fetched) and all(map(self._trusts_lookup, fetched))

    def _trusts_lookup(self, lookup: Lookup) -> bool:
        if self.is_trusted_by_name(str(lookup.result)):
            return True
        return not known(lookup.owner) and self.is_trusted_by_name(str(lookup.owner))

    def is_trusted_by_name(self, name: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in self._trust)

    def names_to_trust(self, file: File) -> set[Global]:
        """What the user would still have to vouch for. In place of getattr, that is what the file fetches with it."""
        facts = self.facts(file)
        unknown = (name for name, use in facts.assessment.uses.items() if use.risk is Risk.UNKNOWN)
        names = {name for name in unknown if not self.trusts(str(name), facts)}
        fetched = [lookup for lookup in facts.assessment.lookups if not lookup.is_known]
        if GETATTR in names and fetched:
            names.remove(GETATTR)
            untrusted = (lookup for lookup in fetched if not self._trusts_lookup(lookup))
            names.update(lookup.result if known(lookup.owner) else lookup.owner for lookup in untrusted)
        return names

    def risk_findings(self, file: File) -> Iterator[Finding]:
        facts = self.facts(file)
        risky = {name: use for name, use in facts.uses.items() if use.risk}
        weights = Help(
            "to take the weights without running anything", command("convert", file.path, "--to", "safetensors")
        )
        dangerous = {name: use for name, use in risky.items() if use.risk is Risk.DANGEROUS}
        unknown = {name: use for name, use in risky.items() if name not in dangerous and not self.trusts(name, facts)}
        if dangerous:
            message = f"loading it without restrictions is dangerous: {_named(dangerous)}"
            yield error(Code.DANGEROUS_GLOBAL, file.path, message, weights.after("do not load or allowlist it"))
        if unknown:
            message = f"it uses {counted(len(unknown), 'global')} not known to be harmless: {_named(unknown)}"
            flags = trust_flags(self.names_to_trust(file))
            advice = " ".join(map(quote, flags)) if flags else "a --trust for each name or package"
            help = weights.after(f"if you know its code, add {advice}")
            yield error(Code.UNKNOWN_GLOBAL, file.path, message, help)

    def verdict_findings(self, file: File, verdict: Verdict) -> Iterator[Finding]:
        facts, torch = self.facts(file), self.release.name
        rewrite = rewrite_help(file.path, self.release)
        if verdict.name == NEEDS_ALLOWLIST:
            are_known = not any(facts.uses[str(name)].risk for name in verdict.needs)
            count = len({str(name) for name in verdict.needs})
            familiar = {1: ", well known", 2: ", both well known"}.get(count, ", all well known") if are_known else ""
            message = f"weights_only=True refuses {counted(count, 'global')}{familiar}{facts.upgrade}"
            help = Help("print the code to put before torch.load", command("allowlist", file.path, "--torch", torch))
            if any(_is_never_allowed(name, facts) for name in verdict.needs):
                help = rewrite.after("no allowlist for it is safe")
            yield warning(Code.NEEDS_ALLOWLIST, file.path, message, help)
        elif verdict.name == NEEDS_REWRITE and verdict.reason:
            upgrade = facts.upgrade if verdict is facts.verdict else ""
            message = f"no allowlist makes torch {torch} load it: {verdict.reason}{upgrade}"
            yield warning(Code.NEEDS_REWRITE, file.path, message, _instead_of_rewriting(file, facts) or rewrite)
        elif verdict.name == UNREADABLE and verdict.reason:
            yield corrupt(file.path, verdict.reason).finding
        elif verdict.name == UNDETERMINED and verdict.reason:
            message = f"only running it would show whether torch {torch} loads it: {verdict.reason}"
            yield error(Code.UNDETERMINED, file.path, message, rewrite)


def rewrite_help(path: str, release: Release) -> Help:
    return Help("write a copy that loads as it is", command("convert", path, "--to", "torch", "--torch", release.name))


def _instead_of_rewriting(file: File, facts: PickleFacts) -> Help | None:
    """How to open a file whose own loader would have no use for a rewritten copy."""
    if file.format in _OTHER_LOADERS:
        help = _OTHER_LOADERS[file.format]
    elif need := find_need(file.root):
        words = f"{need.loader} needs objects that a rewritten copy would lose"
        help = Help(f"{words}; if you trust the file, load it with weights_only=False")
    else:
        return None
    risk = max((use.risk for use in facts.uses.values()), default=Risk.KNOWN)
    if risk is Risk.DANGEROUS:
        return Help("do not load it")
    return help.after("first read the code that it names") if risk else help


def _is_never_allowed(name: Global, facts: PickleFacts) -> bool:
    return name == LOAD_FROM_BYTES or facts.uses[str(name)].risk is Risk.DANGEROUS


def _named(uses: dict[str, Use]) -> str:
    return listed((f"{name[:100]} ({use.reason})" if use.reason else name for name, use in uses.items()), 3)
