"""The member `data` of a stable-baselines3 zip: JSON in which each object is a pickle in base64."""

import binascii

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, corrupt
from ckpt_doctor.core.help import COPY_AGAIN
from ckpt_doctor.core.io.sources import InMemory, Source
from ckpt_doctor.loaders.formats.json_files import read_json_object

_SERIALIZED = ":serialized:"


def may_be_settings(name: str, head: bytes) -> bool:
    return name == "data" and head.lstrip()[:1] in (b"{", b"")


def starts_like_settings(name: str, head: bytes) -> bool:
    """Whether it has a pickle at once, as those that stable-baselines3 writes do."""
    return may_be_settings(name, head) and _SERIALIZED.encode() in head


def pickles_in(settings: Source) -> list[Source]:
    """Each pickle that loading the agent would run, under the path `data/KEY`."""
    try:
        fields = read_json_object(settings, Code.BAD_CONFIG, COPY_AGAIN)
    except CheckpointError as failure:
        if failure.finding.code != Code.BAD_CONFIG:
            raise
        return []  # It is other data of that name.
    pickles: list[Source] = []
    for key, value in fields.items():
        if isinstance(value, dict) and isinstance(text := value.get(_SERIALIZED), str):
            try:
                data = binascii.a2b_base64(text.encode())
            except ValueError as failure:
                raise corrupt(settings.path, f"{key[:200]} is not base64") from failure
            pickled = InMemory(f"{settings.path}/{key[:200].replace('/', '%2F').replace('.', '%2E')}", data)
            pickled.enclosure = settings.enclosure
            pickles.append(pickled)
    return pickles
