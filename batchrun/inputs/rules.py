"""Completing a job's rules with the run's judge and scorers, and checking their final values."""

import functools
import importlib.util
import re
from collections.abc import Mapping
from typing import Any

from batchrun.core import errors, final_answer, jsontext, modelname
from batchrun.core.errors import UsageError
from batchrun.core.job import JUDGED, RULE_FIELDS, field_of
from batchrun.core.messages import Json
from batchrun.inputs.files import Inputs
from batchrun.inputs.scripts import Scripts
from batchrun.llm.profiles import PROFILES
from batchrun.settings import parsers
from batchrun.settings.sources import Config

_OF_A_CHECK = (
    "check_from",
    "check_inputs",
    "check_always",
    "check_live",
    "check_report",
    "must_pass",
)


def judge_of(config: Config, model: str | None) -> str | None:
    """A name without a provider takes that of the run's *model*."""
    judge, endpoints = config.settings.judge_model, {*PROFILES, *(config.settings.endpoints or ())}
    try:
        return judge and modelname.qualify(judge, endpoints, model and modelname.split(model)[0])
    except ValueError as exc:
        raise UsageError(f"{config.where('judge_model')} {exc}") from exc


class RunRules:
    def __init__(self, config: Config, scorers: Mapping[str, str]) -> None:
        """*scorers* has a digest of each one's code."""
        self.judge = judge_of(config, config.settings.model)
        self._scorers = dict(scorers)
        self.inputs = Inputs(config)
        self._scripts = Scripts(config)

    def complete(self, fields: Json) -> None:
        """Add to a job's *fields*. Raises ValueError for a rule that no answer could meet."""
        if self._scorers:
            fields["scorers"] = self._scorers
        for name in fields.keys() & RULE_FIELDS:
            if values := _final_values(name, fields.pop(name)):
                fields[name] = values
        for name in _OF_A_CHECK:
            if fields.get(name) == () or "check" not in fields:
                fields.pop(name, None)
        if "must_pass" in fields and "check_report" not in fields:
            raise ValueError("must_pass needs check_report, the JUnit file that the check writes.")
        if names := fields.get("check_inputs"):
            fields["check_inputs_digest"] = self.inputs.digest("check_inputs", names)
        if "check" in fields and (digest := self._scripts.digest(fields["check"])):
            fields["check_scripts"] = digest
        names = [each.partition("=")[0] for each in fields.get("judge_score", ()) if each]
        for name in names:
            if field_of(name) or name in self._scorers or names.count(name) > 1:
                raise ValueError(f"judge_score: the name {name} is taken. Choose another.")
        if judged := next(filter(fields.__contains__, JUDGED), None):
            if not self.judge:
                raise UsageError(f"{judged} needs a judge. Name one with --judge-model.")
            fields["judge_model"] = self.judge


def _final_values(name: str, given: Any) -> tuple[Any, ...]:
    """None holds the place of a blank one, but not at the end."""
    final = _FINAL.get(name, str)
    try:
        values = [None if value is None else final(value) for value in parsers.each(given)]
    except UsageError:
        raise
    except ValueError as exc:
        raise ValueError(f"{name} {exc}.") from exc
    while values and values[-1] is None:
        values.pop()
    return tuple(filter(None, values) if name == "check" else values)


def _number(value: str) -> str:
    if final_answer.expected_number(value) is None:
        raise ValueError(
            f"is not one plain number: {jsontext.shorten(value, 60)!r}. Give one in digits. "
            "For a formula or a tuple use expect_math, and for a text expect_exact"
        )
    return value


def _choice(value: str) -> str:
    if not (found := re.fullmatch(r"[(\[]?([A-Za-z])[)\]]?\.?", value.strip())):
        raise ValueError(
            f"must be one letter, such as B or (B), not {jsontext.shorten(value, 60)!r}. "
            "A template turns a position into one: {{ 'ABCD'[answer | int] }}"
        )
    return found[1].upper()


def _math(value: str) -> str:
    _find_math_verify()
    return value


@functools.cache
def _find_math_verify() -> None:
    """Only the process that matches imports it, which takes a second."""
    with errors.needing("math"):
        if not importlib.util.find_spec("math_verify"):
            raise ImportError


def _data(value: Any) -> Json | None:
    if not (data := parsers.mapping(value)):
        raise ValueError("has no keys. Name what the answer must hold")
    return {key: item for key, item in data.items() if not parsers.is_blank(item)} or None


_FINAL: dict[str, parsers.Parser] = {
    "expect_number": _number,
    "expect_choice": _choice,
    "expect_math": _math,
    "expect_data": _data,
}
