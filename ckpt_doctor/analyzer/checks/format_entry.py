"""The `format` entry in the metadata of a model's safetensors file."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, note
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.loaders.discovery import names
from ckpt_doctor.loaders.formats.file import File, FileFormat


def check_format_entry(file: File) -> Iterator[Finding]:
    """Report a model file without the entry, which `from_pretrained` of transformers 4 reads before any tensor."""
    if file.format != FileFormat.SAFETENSORS or file.errors or "format" in file.metadata:
        return
    name = file.source.name
    is_shard = names.HUB_SHARD.fullmatch(name) is not None
    if name.startswith("model.") or (is_shard and not name.startswith("diffusion_")):
        message = (
            'its metadata has no "format" entry, on which from_pretrained fails in most releases of transformers 4'
        )
        yield note(Code.MISSING_FORMAT, file.path, message, Help("add it", command("repair", file.path)))
