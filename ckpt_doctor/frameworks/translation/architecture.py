"""What transformers does to a model's names when it saves it, from the table in transformers.json.

scripts/derive_transformers_table.py writes that table.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import AnyTensor
from ckpt_doctor.frameworks.translation.rules import Rule, new_names, rename, rule_with_steps, translate
from ckpt_doctor.frameworks.translation.steps import Config

_MOST_NESTING = 8
_EXPERT_NUMBER = regex(r"(?<=\.experts\.)[0-9]+")


@cache
def table() -> dict[str, Any]:
    content: dict[str, Any] = json.loads(Path(__file__).with_name("transformers.json").read_bytes())
    return content


class _Part(NamedTuple):
    """The whole model, or a model inside it such as a vision tower."""

    path: str
    """What its names start with: empty, or ending in a dot."""
    name: str
    model_type: str
    entry: Mapping[str, Any]
    config: Config


class _Pair(NamedTuple):
    """One of transformers' rules, in both directions."""

    save: Rule
    load: Rule
    only_if_loaded: bool
    """Saving applies it only to a model whose file needed it when it was loaded."""


@dataclass(frozen=True)
class Architecture:
    """A model class of transformers, with the models that one config puts inside it."""

    name: str
    config: Config
    loaded_from: Collection[str] = ()
    """The names in the file that the model was loaded from, if they are known. Saving gives the same ones back."""

    def to_saved(self, tensors: Mapping[str, AnyTensor], path: str) -> dict[str, AnyTensor]:
        """Translate tensors with live names, which may be only a part of the model."""
        return translate(tensors, self._saving, self.config, path)

    def saved_names(self, live_name: str) -> list[str]:
        """The names of what is saved of one live tensor. A `*` stands for the numbers of a series."""
        return new_names(live_name, self._saving)

    def live_names(self, saved_name: str) -> list[str]:
        """The names of the live tensors that one saved tensor goes into."""
        name = rename(saved_name, self.loading)
        found = rule_with_steps(name, self.loading)
        return found[1].names if found else [name]

    def find_live(self, names: Collection[str]) -> list[str]:
        """The names that only a live model has. There are none in a file that `save_pretrained` wrote.

        A name counts if saving changes it and loading brings it back, and if the reverse is not true as well.
        """
        if not self._pairs:
            return []
        plain = replace(self, loaded_from=())
        is_live = cache(lambda name: plain._survives_saving(name) and not plain._survives_loading(name))
        return [name for name in names if is_live(_EXPERT_NUMBER.sub("0", name))]

    @property
    def prefix(self) -> str:
        """The attribute that holds the base model. Loading adds it to names, or takes it off, as the class needs."""
        return str(self._parts[0].entry.get("prefix", ""))

    def _survives_saving(self, name: str) -> bool:
        saved = self.saved_names(name)
        loaded = self.live_names(saved[0].replace("*", "0"))
        return saved != [name] and (name in loaded or f"{self.prefix}.{name}" in loaded)

    def _survives_loading(self, name: str) -> bool:
        live = self.live_names(name)
        return live != [name] and any(_fits(name, saved) for saved in self.saved_names(live[0]))

    def ties(self, names: Collection[str]) -> dict[str, str]:
        """Each of these live names that loading fills with another of them, with that other name."""
        ties: dict[str, str] = {}
        for part in self._parts:
            if not part.config.get("tie_word_embeddings", part.entry.get("tied_by_default")):
                continue
            own = sorted(name.removeprefix(part.path) for name in names if name.startswith(part.path))
            for copy, original in part.entry.get("ties", {}).items():
                copies = [part.path + name for name in own if re.match(copy, name)]
                originals = [part.path + name for name in own if re.match(original, name)]
                ties |= dict(zip(copies, cycle(originals)))
        return {name: original for name in ties if (original := _end_of_chain(name, ties))}

    @property
    def unsaved(self) -> set[str]:
        """The live names that are never saved, since the model computes those tensors."""
        return {part.path + name for part in self._parts for name in part.entry.get("unsaved", ())}

    def always_built(self, names: Collection[str] = ()) -> list[str]:
        """The live names of the weights that the class has under every config. Of its layers, only the first counts.

        A part that only some configs build counts if some of `names` lie in it.
        """
        paths = {part.path for part in self._parts}
        built = [""]
        for part in self._parts:
            if part.path in built or any(name.startswith(part.path) for name in names):
                built += [f"{part.path}{module}." for module in part.entry.get("always", ())]
        return [f"{path}weight" for path in built if path not in paths]

    @cached_property
    def _parts(self) -> list[_Part]:
        return list(_parts_of(self.name, self.config))

    @cached_property
    def _pairs(self) -> list[_Pair]:
        """The rules of all parts, in the order of loading. A family's rules count once for all that lies in a part."""
        pairs = []
        claimed: list[tuple[str, str]] = []
        for part in self._parts:
            family = part.name if part.name in table()["rules"] else part.model_type
            if any(each in (part.name, family) and part.path.startswith(path) for each, path in claimed):
                continue
            if family in table()["rules"]:
                pairs += [_pair(row, _scopes(part.path, self.prefix)) for row in _rows_of(family)]
                claimed += [(family, part.path), (part.name, part.path)]
        return pairs

    @cached_property
    def _used_pairs(self) -> list[_Pair]:
        """The rules that saving undoes: those that loading needed, or for a new model all the usual ones."""
        if not self.loaded_from:
            return [pair for pair in self._pairs if not pair.only_if_loaded]
        names = set(self.loaded_from)
        used = []
        for pair in self._pairs:
            if not pair.load.steps and any(map(pair.load.match, names)):
                used.append(pair)
                names = {rename(name, [pair.load]) for name in names}
        used += [pair for pair in self._pairs if pair.load.steps and any(map(pair.load.match, names))]
        return used

    @cached_property
    def _saving(self) -> list[Rule]:
        return [pair.save for pair in reversed(self._used_pairs)]

    @cached_property
    def loading(self) -> list[Rule]:
        """The rules that lead from saved names to live ones. Their steps are those of saving."""
        return [pair.load for pair in self._used_pairs]


def find_architecture(config: Config, names: Collection[str]) -> Architecture | None:
    """The class that a config names or, failing that, the one of its model type that suits these weights.

    None if the table lacks the model type.
    """
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        return None
    classes = table()["classes"]
    match config.get("architectures"):
        case [str(named), *_]:
            name = named.removeprefix("FSDP")  # FSDP2 gives the model a class of its own.
            if name in classes and classes[name].get("type") == model_type:
                return Architecture(name, config)
    base, *heads = (by_type.get(model_type) for by_type in table()["tasks"].values())
    others = [name for name, entry in classes.items() if entry.get("type") == model_type]
    with_head = [name for name in (*heads, *others) if name in classes and name != base]
    with_head = [name for name in with_head if classes[name].get("type") == model_type]
    if base in classes:
        prefix = f"{classes[base].get('prefix')}."
        if not with_head or not any(name.startswith(prefix) for name in names):
            return Architecture(base, config)
    return Architecture(with_head[0], config) if with_head else None


def _parts_of(name: str, config: Config, path: str = "", depth: int = 0, shared_type: str = "") -> Iterator[_Part]:
    """A model and all those inside it, each before its own parts. One that shares a config has its model type."""
    entry = table()["classes"][name]
    model_type = shared_type or entry.get("type", "")
    yield _Part(path, name, model_type, entry, config)
    if depth == _MOST_NESTING:
        return
    for attribute, usual, key in entry.get("parts", ()):
        if not key:
            yield from _parts_of(usual, config, f"{path}{attribute}.", depth + 1, model_type if key == "" else "")
            continue
        inner = config[key] if isinstance(config.get(key), dict) else {}
        yield from _parts_of(_class_for(inner, usual), inner, f"{path}{attribute}.", depth + 1)


def _class_for(config: Config, usual: str) -> str:
    """The class that a part's config chooses in place of the usual one, as when Llava has another language model."""
    classes, model_type = table()["classes"], config.get("model_type")
    if not isinstance(model_type, str) or model_type == classes[usual].get("type"):
        return usual
    for by_type in table()["tasks"].values():
        if usual in by_type.values() and by_type.get(model_type) in classes:
            chosen: str = by_type[model_type]
            return chosen
    return usual


def _rows_of(family: str) -> Sequence[Mapping[str, Any]]:
    rows = table()["rules"][family]
    return _rows_of(rows) if isinstance(rows, str) else list(rows)


def _pair(row: Mapping[str, Any], scopes: Sequence[str]) -> _Pair:
    steps, offset = row.get("steps", ()), row.get("offset", 0)
    # The loading rule is only ever asked for names, so its steps merely mark it as one that has steps.
    save = Rule(row["save"][0], row["save"][1], steps, scopes, offset)
    load = Rule(row["load"][0], row["load"][1], steps, scopes, -offset)
    return _Pair(save, load, row.get("only_if_loaded", False))


def _scopes(path: str, base: str) -> tuple[str, ...]:
    """A part's rules apply under its path, with the base model's prefix or without."""
    if not path:
        return ("",)
    inner = path.removeprefix(base).removeprefix(".")
    return (f"{base}.{inner}" if base else inner, inner)


def _fits(name: str, saved: str) -> bool:
    return fnmatchcase(name, saved) if "*" in saved else name == saved


def _end_of_chain(name: str, ties: Mapping[str, str]) -> str | None:
    """The name that a tied one is filled from in the end. None if the ties lead in a circle."""
    for _ in range(len(ties)):
        name = ties[name]
        if name not in ties:
            return name
    return None
