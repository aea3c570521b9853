"""`scan --verify`: the user's own transformers says whether each model loads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ckpt_doctor.backends.torch.meta_model import Outcome, load_on_meta
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, error, note
from ckpt_doctor.core.text import counted, fold_numbers, listed
from ckpt_doctor.frameworks.libraries.checks.families import Config
from ckpt_doctor.frameworks.libraries.checks.layers import AT_RANDOM, SAME_SAVE
from ckpt_doctor.frameworks.libraries.library import Blueprint, Model
from ckpt_doctor.frameworks.libraries.model_folder import all_load
from ckpt_doctor.frameworks.libraries.registry import with_parts

_LOAD_IT = "load it yourself to be sure"


def verify_models(models: Sequence[Model], python: str) -> tuple[list[Model], list[Finding]]:
    """The models with the exact answer where it can be had, and what was found. One process builds them all."""
    undecided = [part for model in models if model.loads is not False for part in with_parts(model)]
    blueprints = [part.blueprint for part in undecided if part.blueprint]
    found = {each.path: [skipped] for each in blueprints if (skipped := _why_not(each))}
    blueprints = [each for each in blueprints if each.path not in found]
    jobs = [(each.config, {name: (t.dtype.name, t.shape) for name, t in each.weights.items()}) for each in blueprints]
    try:
        version, outcomes = load_on_meta(python, jobs) if jobs else ("", [])
    except CheckpointError as failure:
        return list(models), [failure.finding]
    for blueprint, outcome in zip(blueprints, outcomes, strict=True):
        found[blueprint.path] = list(_findings(blueprint.path, outcome, f"transformers {version}"))
    findings = [finding for each in found.values() for finding in each]
    for model in models:
        if model.loads is not False and not any(part.blueprint for part in with_parts(model)):
            message = "it was not verified: --verify builds only whole models of transformers"
            findings.append(note(Code.VERIFY_FAILED, model.path, message, _LOAD_IT))
    return [_with_answer(model, found) for model in models], findings


def _why_not(blueprint: Blueprint) -> Finding | None:
    if Config(blueprint.config).is_quantized:
        return note(Code.VERIFY_FAILED, blueprint.path, "it was not verified: its weights are quantized", _LOAD_IT)
    if blueprint.config.get("auto_map"):
        message = "it was not verified: its config names code of its own, which is never run"
        return note(Code.VERIFY_FAILED, blueprint.path, message, _LOAD_IT)
    return None


def _findings(path: str, outcome: Outcome, library: str) -> Iterator[Finding]:
    if outcome.unknown:
        message = f"it was not verified: {library} {outcome.unknown}"
        yield note(Code.VERIFY_FAILED, path, message, "name the Python that will load it with --python")
    if outcome.failure:
        message = f"from_pretrained of {library} fails on it: {outcome.failure}"
        yield error(Code.MODEL_MISMATCH, path, message, f"correct config.json, or {SAME_SAVE}")
    if outcome.missing:
        message = f"{library} misses {listed(fold_numbers(outcome.missing), 3)}, {AT_RANDOM}"
        if outcome.unused:
            message += f", and has no use for {listed(fold_numbers(outcome.unused), 1)}"
        yield error(Code.MODEL_MISMATCH, path, message, SAME_SAVE)
    elif outcome.unused:
        unused = f"{counted(len(outcome.unused), 'weight')}: {listed(fold_numbers(outcome.unused), 3)}"
        yield note(Code.MODEL_MISMATCH, path, f"{library} passes over {unused}", f"unless that is meant, {SAME_SAVE}")
    if outcome.mismatched:
        yield error(Code.MODEL_MISMATCH, path, f"for {library}, {listed(outcome.mismatched, 1)}", SAME_SAVE)


def _with_answer(model: Model, found: Mapping[str, Sequence[Finding]]) -> Model:
    """The model with what transformers said of it and of its parts."""
    parts = [_with_answer(part, found) for part in model.parts]
    loads = model.loads_but_for_parts
    if model.blueprint and model.blueprint.path in found:
        findings = found[model.blueprint.path]
        if any(finding.severity is Severity.ERROR for finding in findings):
            loads = False
        elif any(finding.code == Code.VERIFY_FAILED for finding in findings):
            loads = None
        else:
            loads = model.blueprint.files_load
    return replace(model, loads=all_load([loads, *(part.loads for part in parts)]), parts=parts)
