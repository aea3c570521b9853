"""Holds weights whose files cannot show that they are whole against the config, which alone can."""

from collections.abc import Mapping
from dataclasses import replace

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, Severity
from ckpt_doctor.core.help import Help
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.tensors.names import unwrapping
from ckpt_doctor.core.tensors.recipes import AnyTensor
from ckpt_doctor.loaders.discovery.names import CONFIG
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint

_FETCH = Help(
    "if the config is this model's, the files of a rank are missing: fetch them from the node that wrote them. "
    "Otherwise give the right config with --config"
)


def confirm(checkpoint: Checkpoint, folder: Folder | None) -> Finding | None:
    """Settle `checkpoint.unconfirmed` by the config in a folder.

    Gives None if the config confirms the weights, an error if it contradicts them, and otherwise that finding.
    """
    # Every scan imports this module, and few checkpoints are in doubt.
    from ckpt_doctor.frameworks.libraries.checks.families import Config
    from ckpt_doctor.frameworks.libraries.checks.layers import check_layers
    from ckpt_doctor.frameworks.libraries.checks.vocabulary import check_vocabulary
    from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder

    doubt = checkpoint.unconfirmed
    if doubt is None or folder is None or checkpoint.faults or not checkpoint.weights:
        return doubt
    model = ModelFolder(folder)
    fields = model.read(CONFIG)
    if fields is None or not isinstance(fields.get("model_type"), str) or (config := Config(fields)).is_own_code:
        return doubt
    model.give(_unwrapped(checkpoint.weights), checkpoint.path)
    if check_layers(model, config):
        check_vocabulary(model, config, ())
    for finding in model.findings:
        if (
            finding.code == Code.MODEL_MISMATCH
            and finding.severity is Severity.ERROR
            and finding.path == checkpoint.path
        ):
            return doubt if doubt.severity is Severity.ERROR else replace(finding, help=_FETCH)
    return None if model.loads else doubt


def confirmed(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with what the config beside it leaves of the doubt, as a fault or a warning."""
    if checkpoint.unconfirmed is None:
        return checkpoint
    finding = confirm(checkpoint, next((each for each in checkpoint.model_folders if CONFIG in each.files), None))
    checkpoint = replace(checkpoint, unconfirmed=None)
    if finding is None:
        return checkpoint
    if finding.severity is Severity.ERROR:
        return checkpoint.adding(faults=[finding])
    return checkpoint.adding(findings=[finding])


def _unwrapped(weights: Mapping[str, AnyTensor]) -> dict[str, AnyTensor]:
    renaming = unwrapping(weights)
    return {renaming.apply(name): tensor for name, tensor in weights.items()}
