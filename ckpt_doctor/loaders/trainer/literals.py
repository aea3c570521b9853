"""Values as Python prints them or JSON spells them, such as `{'grad_norm': tensor(0.99)}`. Nothing is evaluated."""

import json
import re
from contextlib import suppress
from math import inf, nan
from typing import Any, NamedTuple

from ckpt_doctor.core.patterns import regex

_TOKEN = regex(
    r"""\s*(?:(?P<number>[-+]?(?:[0-9]{1,400}\.?[0-9]{0,400}|\.[0-9]{1,400})(?:[eE][-+]?[0-9]{1,9})?)
    |(?P<string>"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*')
    |(?P<name>-?[A-Za-z_][\w.]*=?|<[^<>\n]{0,200}>|\.\.\.)
    |(?P<mark>[][{}(),:]))""",
    re.VERBOSE,
)
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None, "np.true_": True, "np.false_": False}
_NON_FINITE = {"nan": nan, "inf": inf, "-inf": -inf, "infinity": inf, "-infinity": -inf}
_WRAPPER = regex(r"(?:torch\.)?tensor|(?:np\.|numpy\.)?(?:array|float[0-9]+|u?int[0-9]+|bool_?)")
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_DEEPEST = 100
_ENTRY_DEPTH = 2
"""Where the entries of a state's history lie. In a file that was only cut short, `json` reads them much faster."""
_JSON = json.JSONDecoder()


class Parsed(NamedTuple):
    value: Any
    end: int
    """Where the value ends, or where the text stopped making sense."""
    is_whole: bool
    broken_key: Any = None
    """In a dict that is not whole, the key whose list or dict has only its first members."""


class _Broken(Exception):
    """The text ends, or is no value. `partial` holds the members that were complete."""

    partial: Any = None
    key: Any = None


def parse_printed(text: str, start: int = 0) -> Parsed:
    """The value at `start`. A tensor or numpy value becomes the numbers in it."""
    parser = _Parser(text, start)
    try:
        return Parsed(parser.value(0), parser.position, True)
    except _Broken as broken:
        return Parsed(broken.partial, parser.position, False, broken.key)


def unwrapped(text: str) -> Any:
    """The numbers in a string such as `tensor(0.99, device='cuda:0')`. Any other string stays as it is."""
    if not (text.endswith(")") and _WRAPPER.fullmatch(text[: text.find("(")])):
        return text
    parsed = parse_printed(text)
    return parsed.value if parsed.is_whole and parsed.end == len(text) else text


class _Parser:
    def __init__(self, text: str, position: int) -> None:
        self._text, self.position = text, position
        self._tries_json = True

    def _take(self, mark: str) -> bool:
        """Step over `mark` if it comes next."""
        token = _TOKEN.match(self._text, self.position)
        if token is None or token["mark"] != mark:
            return False
        self.position = token.end()
        return True

    def value(self, depth: int) -> Any:
        token = _TOKEN.match(self._text, self.position)
        if token is None or depth > _DEEPEST or (token["mark"] and token["mark"] not in _CLOSING):
            raise _Broken
        if token["mark"] == "{" and depth == _ENTRY_DEPTH and self._tries_json:
            try:
                entry, self.position = _JSON.raw_decode(self._text, token.start("mark"))
                return entry
            except (ValueError, RecursionError):
                self._tries_json = False  # Each failure counts the lines of the whole text.
        self.position = token.end()
        if number := token["number"]:
            return int(number) if number.lstrip("+-").isdigit() else float(number)
        if token["string"]:
            return _string(token["string"])
        if token["name"]:
            return self._named(token["name"], token.start("name"), depth)
        return self._members(token["mark"], depth)

    def _named(self, name: str, start: int, depth: int) -> Any:
        """The value that starts with a name: a keyword argument, a call such as `tensor(1.0)`, or a constant."""
        if name.endswith("="):
            return self.value(depth + 1)
        if self._take("("):
            try:
                arguments = self._members("(", depth)
            except _Broken:
                raise _Broken from None
            if not (arguments and _WRAPPER.fullmatch(name)):
                return self._text[start : self.position]
            return arguments[0]
        word = name.lower()
        return _CONSTANTS[word] if word in _CONSTANTS else _NON_FINITE.get(word, name)

    def _members(self, opening: str, depth: int) -> Any:
        """The dict or list whose opening bracket has just been read."""
        members: Any = {} if opening == "{" else []
        key = None
        try:
            while not self._take(_CLOSING[opening]):
                key = None
                key = self._key(depth) if opening == "{" else None
                member = self.value(depth + 1)
                # A number may itself be cut short: it counts only once something follows it.
                goes_on = self._take(",")
                if not (goes_on or self._take(_CLOSING[opening])):
                    raise _Broken
                if opening == "{":
                    members[key] = member
                else:
                    members.append(member)
                if not goes_on:
                    break
        except _Broken as broken:
            # Only a field of the outermost dict is of use in part, such as the start of log_history.
            keeps_part = depth == 0 and key is not None and broken.partial is not None
            if keeps_part:
                broken.partial, broken.key = {**members, key: broken.partial}, key
            else:
                broken.partial, broken.key = members, None
            raise
        return members

    def _key(self, depth: int) -> Any:
        try:
            key = self.value(depth + 1)
        except _Broken:
            raise _Broken from None
        if isinstance(key, (list, dict)) or not self._take(":"):
            raise _Broken
        return key if isinstance(key, str) else json.dumps(key)


def _string(quoted: str) -> str:
    body = quoted[1:-1]
    if "\\" in body:
        with suppress(ValueError):
            return str(json.loads('"' + re.sub(r"\\.|\"", _as_json_escape, body) + '"'))
    return body


def _as_json_escape(match: re.Match[str]) -> str:
    return {"\\'": "'", '"': '\\"', "\\x": "\\u00"}.get(match[0], match[0])
