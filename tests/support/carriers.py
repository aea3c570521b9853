"""One pickle in every container and under every odd name. Loaded, it would create a marker file."""

import base64
import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import shlex
import tarfile
import zipfile
import zlib
from functools import partial

import joblib
import numpy as np
import torch


class WritesMarker:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.system, (f"touch {shlex.quote(str(self.marker))}",)


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def torch_bytes(value, **options):
    return written(lambda buffer: torch.save(value, buffer, **options))


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            archive.writestr(name, data)
    return buffer.getvalue()


def tar_of(members, compression="", format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}", format=format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(data), 1.5 if format == tarfile.PAX_FORMAT else 1
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def members_of(archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def _objects(value):
    return np.array([value], dtype=object)


def _joblib(value, compress=0):
    return written(lambda buffer: joblib.dump(value, buffer, compress=compress))


def _exported(value):
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
    members = members_of(written(lambda buffer: torch.export.save(program, buffer)))
    (inputs,) = (name for name in members if "sample_inputs" in name)
    return zip_of(members | {inputs: torch_bytes(value)}, zipfile.ZIP_STORED)


def agent_of(pickles):
    """A zip as stable-baselines3 writes it, with these pickles among its settings."""
    settings = {key: {":type:": "", ":serialized:": base64.b64encode(data).decode()} for key, data in pickles.items()}
    return zip_of({"data": json.dumps(settings | {"gamma": 0.99}, indent=4), "policy.pth": torch_bytes({})})


def _added_to_a_torch_file(value):
    return zip_of(members_of(torch_bytes({"w": torch.ones(2)})) | {"archive/extra.pkl": pickle.dumps(value)})


PAYLOADS = {
    "model.pt": torch_bytes,
    "legacy.pt": partial(torch_bytes, _use_new_zipfile_serialization=False),
    "model.pkl": pickle.dumps,
    "protocol0.bin": partial(pickle.dumps, protocol=0),
    "protocol1.dat": partial(pickle.dumps, protocol=1),
    "labels.npy": lambda value: written(lambda buffer: np.save(buffer, _objects(value))),
    "stats.npz": lambda value: written(lambda buffer: np.savez_compressed(buffer, _objects(value))),
    "after_array.joblib": lambda value: _joblib([np.arange(5.0), value]),
    "in_array.joblib": lambda value: _joblib([np.arange(5.0), _objects(value)]),
    "compressed.joblib": lambda value: _joblib([np.arange(5.0), value], compress=3),
    "compressed.pkl": lambda value: _joblib([np.arange(5.0), value], compress=("lzma", 1)),
    "agent.zip": lambda value: agent_of({"policy_class": pickle.dumps(value)}),
    "exported.pt2": _exported,
    "extra_member.pt": _added_to_a_torch_file,
}
"""From a value to the bytes of a file of that name."""

CONTAINERS = {
    "ppo.zip": lambda name, data: zip_of({"README": b"words", name: data}),
    "model.mar": lambda name, data: zip_of({"MAR-INF/MANIFEST.json": b"{}", name: data}, zipfile.ZIP_STORED),
    "bzip2.zip": lambda name, data: zip_of({name: data}, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda name, data: zip_of({name: data}, zipfile.ZIP_LZMA),
    "asr.nemo": lambda name, data: tar_of({"./model_config.yaml": b"a: 1", f"./{name}": data}),
    "model.tar.gz": lambda name, data: tar_of({f"code/{name}": data}, "gz"),
    "model.tar.bz2": lambda name, data: tar_of({name: data}, "bz2", tarfile.GNU_FORMAT),
    "model.tar.xz": lambda name, data: tar_of({name: data}, "xz"),
    "packed.gz": lambda _, data: gzip.compress(data),
    "packed.bz2": lambda _, data: bz2.compress(data),
    "packed.xz": lambda _, data: lzma.compress(data, preset=1),
    "packed.z": lambda _, data: zlib.compress(data),
}
"""From a member's name and bytes to those of a container of that name."""

ODD_NAMES = (
    *("{}.bak", "{}~", "{}.tmp", "._{}", ".{}", ".ckpt-doctor-{}", ".hidden/{}", "old.bak/{}", "__MACOSX/{}"),
    *("site-packages/{}", "no-environment/{}", "README.md", "config.json", "photo.jpg", "notes.txt", "no-suffix"),
    "line\nbreak",
)


def matrix(marker):
    """The cases by group, each a dict of files by relative path."""
    value = WritesMarker(marker)
    payloads = {name: write(value) for name, write in PAYLOADS.items()}
    once = {name: pack("model.pt", payloads["model.pt"]) for name, pack in CONTAINERS.items()}
    unzipped = {f"unzipped/{name}": data for name, data in members_of(payloads["model.pt"]).items()}
    disguised = {**{name: payloads[name] for name in ("model.pt", "protocol0.bin")}, "ppo.zip": once["ppo.zip"]}
    return {
        "a file of each format": [*({name: data} for name, data in payloads.items()), unzipped],
        "each format in each container": [
            {outer: pack(name, data)} for outer, pack in CONTAINERS.items() for name, data in payloads.items()
        ],
        "each container in each container": [
            {outer: pack(name, data)} for outer, pack in CONTAINERS.items() for name, data in once.items()
        ],
        "under an odd name": [
            {odd.format(name): data, "no-environment/pyvenv.cfg": b"home = x\n"}
            for odd in ODD_NAMES
            for name, data in disguised.items()
        ],
        "under an odd name, two containers deep": [
            {"model.tar.gz": tar_of({odd.format("inner.zip"): zip_of({odd.format(name): data})}, "gz")}
            for odd in (*ODD_NAMES, ".git/{}", "__pycache__/{}", "../../{}", "/{}")
            for name, data in disguised.items()
        ],
    }


def write_case(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
