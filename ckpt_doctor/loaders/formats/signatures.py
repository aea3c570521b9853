"""What the first bytes of a file say that it is."""

import re
from enum import Enum
from typing import NamedTuple

from ckpt_doctor.core.help import COPY_AGAIN, Help
from ckpt_doctor.core.io.compression import Codec
from ckpt_doctor.core.io.storages import ZIP_HEADER_MAGIC
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.loaders.formats.torch.legacy import MAGIC

HEAD_SIZE = 512
SAFETENSORS = regex(rb'.{4}\0{4}\s*\{\s*["}]', re.DOTALL)
PICKLE_PROTOCOL = regex(rb"\x80[\x02-\x05]")
_TORCH_MEMBER = regex(
    rb"data\.pkl|/data/(?!weights/|constants/|sample_inputs/|aotinductor/)|/version|/byteorder|/\.format_version|/code/"
)
_TAR = regex(rb".{257}ustar|.{100}[0-7 \0]{48}[0-7 ][0-7]{5}[0-7\0]", re.DOTALL)
_TORCH_TAR = (b"sys_info", b"././@Pax")
TORCH_TAR_MEMBERS = ("sys_info", "storages", "tensors", "pickle")
HTML = regex(rb"(?:\xef\xbb\xbf)?\s*<(?i:!doctype|!--|\?xml|html|head|body|meta|title|script|h1|a href|error)")
_PATH_FILE_LINE = regex(rb"|#.*|[\w.:~@+-]*[/\\][\w ./\\:~@+-]*|\.+")
IMPORT_LINE = regex(rb"(?:\A|\A\xef\xbb\xbf|[\n-\r\x1c-\x1e\x85\xa8\xa9])import[ \t]")
"""After any byte that can end a line for `str.splitlines`."""


class Nature(Enum):
    CONTAINER = "a container that we open"
    SEALED = "a container that we cannot open"
    FOREIGN = "a format that is no pickle"
    STAND_IN = "what a failed download leaves"


class Signature(NamedTuple):
    pattern: bytes
    title: str
    nature: Nature
    help: str
    codec: Codec | None = None


def _stream(pattern: bytes, title: str, codec: Codec) -> Signature:
    return Signature(pattern, title, Nature.CONTAINER, "unpack it first", codec)


def _sealed(pattern: bytes, title: str) -> Signature:
    return Signature(pattern, title, Nature.SEALED, "unpack it, and scan what comes out")


ZIP = Signature(rb"PK\x03\x04", "a zip archive", Nature.CONTAINER, "unzip it first")
TAR = Signature(_TAR.pattern, "a tar archive", Nature.CONTAINER, "unpack it first")
NPY = Signature(rb"\x93NUMPY", "a numpy array file", Nature.FOREIGN, "open it with numpy.load")
ELF = Signature(rb"\x7fELF", "a compiled program or library", Nature.FOREIGN, "check the path")
LFS_POINTER = Signature(
    rb"version https://git-lfs",
    "a Git LFS pointer, not the file that it stands for",
    Nature.STAND_IN,
    Help("fetch it", "git lfs pull"),
)
WEB_PAGE = Signature(
    rb"(?:\xef\xbb\xbf)?\s*<",
    "a web page, saved in place of the file",
    Nature.STAND_IN,
    "download it from its raw URL, and sign in if the site asks for that",
)
ZEROS = Signature(
    rb"\0+\Z", "the file starts with nothing but zeros, as after an unfinished download", Nature.STAND_IN, COPY_AGAIN
)
_SIGNATURES = (
    ZIP,
    _stream(rb"\x1f\x8b\x08", "a gzip archive", Codec.GZIP),
    _stream(rb"BZh[1-9]", "a bzip2 archive", Codec.BZIP2),
    _stream(rb"\xfd7zXZ", "an xz archive", Codec.XZ),
    _stream(rb"\x5d\0", "an lzma archive", Codec.LZMA),
    _stream(rb"\x78[\x01\x5e\x9c\xda]", "zlib data, as joblib writes with compress", Codec.ZLIB),
    _sealed(rb"7z\xbc\xaf\x27\x1c", "a 7z archive"),
    _sealed(rb"Rar!\x1a\x07", "a RAR archive"),
    _sealed(rb"\x28\xb5\x2f\xfd", "zstd data"),
    _sealed(rb"\x04\x22\x4d\x18", "LZ4 data"),
    _sealed(rb"ZF[\s+_0-9A-Fa-fXx]{19}", "a compressed file of joblib before 0.10"),
    NPY,
    ELF,
    Signature(rb"GGUF", "a GGUF model", Nature.FOREIGN, "open it with llama.cpp or the gguf package"),
    Signature(rb"\x89HDF", "an HDF5 file", Nature.FOREIGN, "open it with h5py or Keras"),
    # The IR version, and then the producer's name, the graph or the operator set.
    Signature(
        rb"\x08[\x03-\x10](?:\x12[\x00-\x40][ -~]|\x3a.{1,5}\x0a|\x42.[\x0a\x10])",
        "an ONNX model",
        Nature.FOREIGN,
        "open it with onnx or ONNX Runtime",
    ),
    LFS_POINTER,
    WEB_PAGE,
    ZEROS,
    TAR,
)
_ANY = regex(b"|".join(b"(?:%s)()" % each.pattern for each in _SIGNATURES), re.DOTALL)
_ANY_MAGIC = regex(
    b"|".join([*(each.pattern for each in _SIGNATURES), SAFETENSORS.pattern, PICKLE_PROTOCOL.pattern]),
    re.DOTALL,
)


def signature_of(head: bytes) -> Signature | None:
    """None for a checkpoint that is no zip or tar, for a pickle, and for all that we do not know."""
    match = _ANY.match(head)
    return _SIGNATURES[match.lastindex - 1] if match and match.lastindex else None


def has_any_magic(head: bytes) -> bool:
    """Whether it has a signature, or starts like a checkpoint. This is one quick match, for a dataset's files."""
    return bool(_ANY_MAGIC.match(head))


def is_tar(head: bytes) -> bool:
    """A tar starts with a member's name, which may spell any other signature."""
    return bool(_TAR.match(head))


def starts_like_a_checkpoint(head: bytes) -> bool:
    if head.startswith(ZIP_HEADER_MAGIC):
        return bool(_TORCH_MEMBER.search(head))
    is_old_torch = str(MAGIC).encode() in head[:32] or (head.startswith(_TORCH_TAR) and is_tar(head))
    return bool(SAFETENSORS.match(head) or PICKLE_PROTOCOL.match(head) or is_old_torch)


def is_path_file(name: str, head: bytes) -> bool:
    """Whether it is one of Python's path files, which end in .pth like torch's and list folders or imports."""
    if not name.endswith(".pth") or not head.strip() or b"\0" in head or PICKLE_PROTOCOL.match(head):
        return False
    return bool(IMPORT_LINE.search(head)) or all(_PATH_FILE_LINE.fullmatch(line) for line in head.splitlines())
