"""The devices that a torch file's tensors are tagged for."""

from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, note
from ckpt_doctor.core.text import listed
from ckpt_doctor.loaders.formats.file import File

_EVERYWHERE = {"", "cpu", "meta"}


def check_devices(file: File) -> Iterator[Finding]:
    """Note tensors that a plain `torch.load` would put on a GPU. The number is left out, so all ranks read alike."""
    kinds = {device.partition(":")[0] for device in file.devices} - _EVERYWHERE
    if kinds and not file.format.is_distributed:
        message = (
            f"its tensors are tagged for {listed(sorted(kinds))}, so torch.load fails where that device is missing"
        )
        yield note(Code.NEEDS_MAP_LOCATION, file.path, message, 'pass map_location="cpu" to torch.load')
