"""Holds a planned output against its own config and tokenizer, as `scan` would once it is written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckpt_doctor.converters.description import Description
from ckpt_doctor.converters.options import ConvertOptions
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, Finding, Severity, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.core.tensors.recipes import AnyTensor
from ckpt_doctor.frameworks.divergence import check_divergence
from ckpt_doctor.frameworks.libraries.confirmation import confirm
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder
from ckpt_doctor.frameworks.libraries.registry import check_weights, library_of
from ckpt_doctor.frameworks.translation.architecture import find_architecture
from ckpt_doctor.loaders.formats.detection import FileCache
from ckpt_doctor.loaders.layouts.checkpoint import Checkpoint


class _PlannedFolder(Folder):
    """The output folder as it will be, with each file still where it is copied from."""

    def __init__(self, path: str, files: Mapping[str, Source]) -> None:
        self.path = path
        self._files = {name: source for name, source in files.items() if "/" not in name}

    def list(self) -> tuple[dict[str, Source], dict[str, Folder]]:
        return self._files, {}

    @property
    def parent(self) -> None:
        return None


def check_model(description: Description, tensors: Mapping[str, AnyTensor], path: str) -> list[Finding]:
    """What the model's library would object to in these tensors, which findings call `path`."""
    return check_weights(_PlannedFolder(path, description.files), tensors, path)


def check_wholeness(description: Description, checkpoint: Checkpoint) -> list[Finding]:
    """Warn if neither the files nor `--config` show that no rank is lost. Raises if that config shows a loss."""
    finding = confirm(checkpoint, _PlannedFolder(checkpoint.path, description.files))
    if finding is not None and finding.severity is Severity.ERROR:
        raise CheckpointError(finding)
    return [finding] if finding else []


def check_tree(root: Folder) -> list[Finding]:
    """Warn of what is missing or damaged in a model of several parts, apart from the weights themselves."""
    model, library = ModelFolder(root), library_of(root)
    if library is not None:
        library.check(model)
    return as_warnings(model.findings)


def check_values(checkpoint: Checkpoint, files: FileCache) -> list[Finding]:
    """Warn of weights that have become NaN. A remote checkpoint is not sampled, as each sample is a request."""
    if any(file.source.is_remote for file in checkpoint.files):
        return []
    return as_warnings(list(check_divergence(checkpoint, files)))


def check_live_names(
    description: Description, tensors: Mapping[str, AnyTensor], path: str, options: ConvertOptions
) -> list[Finding]:
    """Warn if `save_pretrained` would give these tensors of the checkpoint at `path` other names."""
    architecture = find_architecture(description.config or {}, tensors)
    live = architecture.find_live(tensors) if architecture else []
    if architecture is None or not live:
        return []
    message = (
        f"these are the names of the model in memory, which other programs and transformers 4 may not know: "
        f"save_pretrained writes {live[0]} as {architecture.saved_names(live[0])[0].replace('*', '0')}"
    )
    help = Help("to write those names, give --to hf")
    if len(options.paths) == 1 and options.takes_everything:  # Otherwise our command would lack the other flags.
        help = Help("write those names", command("convert", path, "--to", "hf"))
    return [warning(Code.LIVE_NAMES, path, message, help)]


def as_warnings(findings: Sequence[Finding]) -> list[Finding]:
    """Errors that do not stop the output from being written."""
    return [replace(each, severity=Severity.WARNING) if each.severity is Severity.ERROR else each for each in findings]
