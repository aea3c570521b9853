"""Tokens and passwords that were saved along with the arguments."""

import re
from collections.abc import Iterator

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import Finding, warning
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.text import listed
from ckpt_doctor.core.values.tree import walk
from ckpt_doctor.loaders.formats.file import File

_SECRET_TEXT = regex(r"\b(?:hf_|api_org_)[A-Za-z0-9]{30,}|--hub[_-]token[= ]\w|://[^\s/:@]{1,200}:[^\s/@]{1,500}@")
_SECRET_NAME = regex(r"(?:\A|[._-])(?:token|api_?key|secret|secret_key|access_key|password)\Z", re.IGNORECASE)
_VOCABULARY = regex(
    r"(?:pad|[be]o[a-z]|unk|sep|cls|mask|stop|start|end|image|video|audio|special"
    r"|placeholder|initializer|modifier|trigger|instance|class)_token\Z"
)
_SHORTEST = 8


def is_secret(name: object, value: object) -> bool:
    """Whether a field holds a credential. `name` may be a dotted path."""
    if not isinstance(value, str) or not value:
        return False
    if _SECRET_TEXT.search(value):
        return True
    # Brackets mark a tokenizer's special token, or a secret that is already masked.
    if not isinstance(name, str) or value[0] in "<[" or not _SECRET_NAME.search(name) or _VOCABULARY.search(name):
        return False
    return len(value) >= _SHORTEST or name.endswith(("hub_token", "password"))


def check_secrets(*files: File) -> Iterator[Finding]:
    """Find credentials in pickled files. Rank files that repeat one pickle are searched once."""
    places: dict[tuple[int, ...], list[str]] = {}
    for file in files:
        if not file.pickles:
            continue
        pickles = tuple(map(id, file.pickles))
        if pickles not in places:
            places[pickles] = [
                path for path, value in walk(file.root) if isinstance(value, str) and is_secret(path, value)
            ]
        if places[pickles]:
            message = f"a token or password is stored in clear, at {listed(places[pickles])}"
            help = Help(
                "revoke it if the file was ever shared; to remove it from the file", command("repair", file.path)
            )
            yield warning(Code.SECRET, file.path, message, help)
