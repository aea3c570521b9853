"""The fields of `trainer_state.json`: which release has which, and what Trainer needs each to hold."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

from ckpt_doctor.core.patterns import regex

Version = tuple[int, int]
TOKENS = "num_input_tokens_seen"
QUOTED_NUMBER = regex(r"-?(?:[0-9]+\.?[0-9]*(?:e[-+][0-9]+)?|nan|inf)")
# A string under another key may be meant as one, such as a version.
_METRIC = regex(rf"loss|\A(?:eval|train)_|\A(?:grad_norm|learning_rate|epoch|step|total_flos|{TOKENS})\Z")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**1000)


class Kind(NamedTuple):
    words: str
    accepts: Callable[[Any], bool]


def _optional(kind: Kind) -> Kind:
    return Kind(f"{kind.words} or null", lambda value: value is None or kind.accepts(value))


_ANY = Kind("anything", lambda _: True)
_COUNT = Kind("a whole number", _is_count)
_NUMBER = Kind("a number", is_number)
_HISTORY = Kind("a list of objects", lambda value: isinstance(value, list) and set(map(type, value)) <= {dict})


class Field(NamedTuple):
    default: Any
    kind: Kind = _ANY
    since: Version = (0, 0)


FIELDS = {
    "best_global_step": Field(None, _optional(_COUNT), (4, 50)),
    "best_metric": Field(None, _optional(_NUMBER)),
    "best_model_checkpoint": Field(None, _optional(Kind("a path", lambda value: isinstance(value, str)))),
    "epoch": Field(None, _optional(_NUMBER)),
    "eval_steps": Field(500, _optional(_NUMBER), (4, 32)),
    "global_step": Field(0, _COUNT),
    "is_hyper_param_search": Field(False),
    "is_local_process_zero": Field(True),
    "is_world_process_zero": Field(True),
    "log_history": Field([], _optional(_HISTORY)),
    "logging_steps": Field(500, _optional(_NUMBER), (4, 32)),
    "max_steps": Field(0),
    TOKENS: Field(0, _COUNT, (4, 36)),
    "num_train_epochs": Field(0),
    "save_steps": Field(500, _optional(_NUMBER), (4, 32)),
    "stateful_callbacks": Field({}, _optional(Kind("an object", lambda value: isinstance(value, dict))), (4, 41)),
    "total_flos": Field(0, _NUMBER),
    "train_batch_size": Field(None, _optional(_COUNT), (4, 36)),
    "trial_name": Field(None),
    "trial_params": Field(None),
}
SUBCLASS_FIELDS = frozenset({"episode"})
"""Added by TRL's own TrainerState."""


def fields_in(version: Version) -> list[str]:
    return [name for name, field in FIELDS.items() if field.since <= version]


def is_of_older_release(state: dict[str, Any]) -> bool:
    """Whether a state has exactly the fields of some release, and that is not the newest."""
    if state.keys() == FIELDS.keys():
        return False
    return any(state.keys() == set(fields_in(field.since)) for field in FIELDS.values())


def entries_with_text(history: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    """The entries that hold a string. Most histories have none, which one pass over all values shows quickly."""
    if not history or str not in map(type, chain.from_iterable(map(dict.values, history))):
        return []
    return [entry for entry in history if str in map(type, entry.values())]


def quoted_numbers(entry: dict[str, Any]) -> dict[str, float]:
    """The metrics of a `log_history` entry that are strings, as transformers 5 prints them."""
    quoted = (key for key, value in entry.items() if type(value) is str and QUOTED_NUMBER.fullmatch(value))
    return {key: _number(key, entry[key]) for key in quoted if _METRIC.search(key)}


def _number(key: str, text: str) -> float:
    number = float(text)
    return int(number) if key in ("step", TOKENS) and number.is_integer() else number


def unknown_fields(state: dict[str, Any]) -> list[str]:
    return [name for name in state if name not in FIELDS and name not in SUBCLASS_FIELDS]


def wrong_fields(state: dict[str, Any]) -> list[str]:
    return [name for name, value in state.items() if name in FIELDS and not FIELDS[name].kind.accepts(value)]
