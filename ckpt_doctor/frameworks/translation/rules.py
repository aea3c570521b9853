"""The interpreter of name translation. Its patterns come from our own tables, never from a file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.tensors.recipes import AnyTensor, Tensor
from ckpt_doctor.core.text import listed
from ckpt_doctor.frameworks.translation.steps import STEPS, Config, Context


class Match(NamedTuple):
    place: int
    """Which of the rule's patterns was found."""
    names: list[str]
    """The name with each of the rule's texts in place of what was found."""


@dataclass(frozen=True)
class Rule:
    """Replaces a part of a name. With steps it also makes new tensors of those that it matches.

    Without steps, each pattern has the text at its own place. With steps, the rule takes one tensor for each pattern,
    and makes one for each text, or a numbered series if the text has a `*`.
    """

    patterns: Sequence[str]
    """Regular expressions, searched for anywhere in a name."""
    texts: Sequence[str]
    r"""In these, `\1` stands for the pattern's first group."""
    steps: Sequence[Mapping[str, Any]] = ()
    scopes: Sequence[str] = ("",)
    """The rule sees only what follows the first of these prefixes that the name has."""
    offset: int = 0
    """Added to the first group, which is then a number."""

    @cached_property
    def _compiled(self) -> list[re.Pattern[str]]:
        return [re.compile(pattern) for pattern in self.patterns]

    def match(self, name: str) -> Match | None:
        """Find the pattern that starts first in the name, and of two such the longer."""
        scope = next((scope for scope in self.scopes if name.startswith(scope)), None)
        if scope is None:
            return None
        rest = name.removeprefix(scope)
        matches = {place: found for place, pattern in enumerate(self._compiled) if (found := pattern.search(rest))}
        if not matches:
            return None
        place = min(matches, key=lambda place: (matches[place].start(), -matches[place].end()))
        found = matches[place]
        group = found[1] or "" if found.re.groups else ""
        if self.offset:
            group = str(int(group[:18]) + self.offset)
        return Match(place, [scope + rest.replace(found[0], text.replace("\\1", group), 1) for text in self.texts])


def rename(name: str, rules: Sequence[Rule]) -> str:
    """Apply each rule without steps in turn."""
    for rule in rules:
        if not rule.steps and (match := rule.match(name)):
            name = match.names[match.place]
    return name


def rule_with_steps(name: str, rules: Sequence[Rule]) -> tuple[Rule, Match] | None:
    """The first rule with steps that matches the name."""
    for rule in rules:
        if rule.steps and (match := rule.match(name)):
            return rule, match
    return None


def new_names(name: str, rules: Sequence[Rule]) -> list[str]:
    """The names that `translate` gives to what it makes of one tensor. A `*` stands for the numbers of a series."""
    found = rule_with_steps(name, rules)
    return [rename(each, rules) for each in (found[1].names if found else [name])]


def translate(
    tensors: Mapping[str, AnyTensor], rules: Sequence[Rule], config: Config, path: str
) -> dict[str, AnyTensor]:
    """Give each tensor to the first rule with steps that matches it, then rename all that results.

    Raises `CheckpointError` if a rule finds only some of its tensors, or shapes that it cannot take.
    """
    return translate_with_origins(tensors, rules, config, path)[0]


def translate_with_origins(
    tensors: Mapping[str, AnyTensor], rules: Sequence[Rule], config: Config, path: str
) -> tuple[dict[str, AnyTensor], dict[str, str]]:
    """As `translate`, and for each new name that of the first tensor that it was made of."""
    groups: dict[str, _Group] = {}
    for name, tensor in tensors.items():
        found = rule_with_steps(name, rules)
        if found is None:
            groups[name] = _Group(None, [name], {0: (name, tensor)})
            continue
        rule, match = found
        group = groups.setdefault(f"\0{match.names[0]}", _Group(rule, match.names, {}))
        if match.place in group.members:
            raise _clash(group.members[match.place][0], name, match.names[0], path)
        group.members[match.place] = name, tensor
    _require_no_dependents(tensors, groups, path)

    translated: dict[str, AnyTensor] = {}
    origins: dict[str, str] = {}
    for group in groups.values():
        for name, tensor in group.made(config, path):
            new_name = rename(name, rules)
            if new_name in translated:
                raise _clash(origins[new_name], group.names[0], new_name, path)
            translated[new_name], origins[new_name] = tensor, group.names[0]
    return translated, origins


class _Group(NamedTuple):
    """The tensors that one use of a rule takes, by the places of their patterns. Without a rule it is one tensor."""

    rule: Rule | None
    new_names: list[str]
    members: dict[int, tuple[str, AnyTensor]]

    @property
    def names(self) -> list[str]:
        return [self.members[place][0] for place in sorted(self.members)]

    def made(self, config: Config, path: str) -> Iterator[tuple[str, AnyTensor]]:
        if self.rule is None:
            yield self.members[0]
            return
        try:
            columns = self._columns(self.rule, config)
        except ValueError as failure:
            raise _in_part(f"{listed(self.names)} cannot become {listed(self.new_names)}: {failure}", path) from None
        for name, column in zip(self.new_names, columns, strict=True):
            for number, tensor in enumerate(column):
                yield name.replace("*", str(number)), tensor

    def _columns(self, rule: Rule, config: Config) -> list[list[Tensor]]:
        if len(self.members) < len(rule.patterns):
            raise ValueError(f"that takes {len(rule.patterns)} tensors, and the others are missing")
        columns = []
        for place in sorted(self.members):
            tensor = self.members[place][1]
            if not isinstance(tensor, Tensor):
                raise ValueError(f"it is a {tensor.kind} tensor")
            columns.append([tensor])
        context = Context(self.names, len(self.new_names), config)
        for step in rule.steps:
            arguments = {key: value for key, value in step.items() if key != "step"}
            columns = STEPS[step["step"]](columns, context, **arguments)
        return columns


def _require_no_dependents(tensors: Mapping[str, AnyTensor], groups: Mapping[str, _Group], path: str) -> None:
    """Refuse a tensor such as `weight_scale_inv` if the `weight` that it describes is rearranged without it."""
    rearranged = set()
    for group in groups.values():
        if group.rule and any(step["step"] != "keep" for step in group.rule.steps):
            rearranged.update(group.names)
    lengths = set(map(len, rearranged))
    for name in tensors:
        if name in rearranged:
            continue
        for length in lengths:
            owner = name[:length]
            if owner in rearranged and name[length] in "._":
                raise _in_part(f"{owner} has to be rearranged, and no rule says what then becomes of {name}", path)


def _in_part(message: str, path: str) -> CheckpointError:
    help = "check that the config is this model's; --to safetensors writes the tensors as they are"
    return refusal(Code.MODEL_MISMATCH, path, message, help)


def _clash(first: str, second: str, new_name: str, path: str) -> CheckpointError:
    message = f"{first} and {second} would both be named {new_name}"
    return refusal(Code.NAME_CLASH, path, message, "leave one out with --exclude")
