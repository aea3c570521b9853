"""Why an allowlist does not make a file load."""

from collections.abc import Iterator

from ckpt_doctor.analyzer.allowlist.plan import Plan
from ckpt_doctor.analyzer.risk.assessment import Risk
from ckpt_doctor.analyzer.weights_only.judge import DCP_FORMATS, Judge, rewrite_help
from ckpt_doctor.analyzer.weights_only.verdict import LOADS, NEEDS_ALLOWLIST
from ckpt_doctor.core.findings import Finding, error
from ckpt_doctor.core.text import command, listed
from ckpt_doctor.loaders.file import File


def is_covered(file: File, plan: Plan, judge: Judge) -> bool:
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


def shortfalls(file: File, plan: Plan, judge: Judge) -> Iterator[Finding]:
    """For a file that is not covered."""
    verdict = judge.verdict(file)
    yield from judge.risk_findings(file)
    if file.format in DCP_FORMATS and not file.errors:
        message = "it is part of a distributed checkpoint, which torch.load does not open"
        yield error("not-allowlisted", file.path, message, f"join it: {command('convert', file.path, '--to', 'torch')}")
    elif verdict.name != NEEDS_ALLOWLIST:
        yield from file.errors
        yield from judge.verdict_findings(file, verdict)
    elif missing := sorted(map(str, verdict.needs - plan.allowed)):
        message = f"the code leaves out {listed(missing, 3)}, which it needs"
        yield error("not-allowlisted", file.path, message, rewrite_help(file.path, judge.release))
