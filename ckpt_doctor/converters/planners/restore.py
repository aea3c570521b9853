"""Plans the output of `--with-state` back as the files that it was made from."""

from collections.abc import Iterator

from ckpt_doctor.analyzer.safety.releases import choose_release
from ckpt_doctor.converters.commit_order import model_order
from ckpt_doctor.converters.destination import chosen, folder_for_folder
from ckpt_doctor.converters.plan import Plan
from ckpt_doctor.converters.planners.conversion import Conversion
from ckpt_doctor.converters.planners.rewrite import tensors_in
from ckpt_doctor.converters.writers.base import OutputFile
from ckpt_doctor.core.findings import misuse
from ckpt_doctor.core.io.folders import Folder
from ckpt_doctor.core.io.sources import Source
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.saved_state.reader import STATE, decode_state


def plan_restore(conversion: Conversion) -> Plan:
    from ckpt_doctor.converters.saved_state.restore import restored_files

    options, folder, manifest = conversion.options, conversion.folder, conversion.manifest
    assert folder is not None and manifest is not None
    release, _, warnings = choose_release(options.torch)
    roots = decode_state(folder, manifest, conversion.files)
    outputs, changes = restored_files(folder, manifest, roots, release, restores_objects=options.restore_objects)
    destination = chosen(options.output, "torch") if options.output else folder_for_folder(folder, [folder], "torch")
    if destination.is_file:
        if len(outputs) != 1:
            raise misuse("-o", f"the saved state is of {len(outputs)} files", "give a folder")
        outputs[0].name = destination.path.name
    return Plan(
        source=folder.path,
        inputs=[*folder.files.values(), *_files_under(folder.folders[STATE])],
        destination=destination,
        outputs=outputs,
        order=model_order(outputs, _weights_name(outputs)),
        tensors=tensors_in(roots),
        changes=changes,
        findings=warnings,
    )


def _files_under(folder: Folder) -> Iterator[Source]:
    yield from folder.files.values()
    for child in folder.folders.values():
        yield from _files_under(child)


def _weights_name(outputs: list[OutputFile]) -> str:
    """The name that the restored weights are loaded by. Empty if they lie only in ZeRO shards or the like."""
    if len(outputs) == 1:
        return outputs[0].name
    unsharded = (output.name.removesuffix(".index.json") for output in outputs)
    return next(filter(names.MODEL_FILE.fullmatch, unsharded), "")
