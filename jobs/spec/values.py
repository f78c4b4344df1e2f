"""The kinds of value in a spec. Each is read as people type it and written in one canonical form."""

import re
import signal
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, WithJsonSchema

from muster import units

# Linux refuses to start a process with a longer argument or variable.
MAX_ARGUMENT_BYTES = 128 * 1024 - 1
STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None:
        raise ValueError('has no value; write "" for empty text')
    if not isinstance(value, str | int | float):
        raise ValueError("must be a single value; put it in quotes if it holds ': ' or brackets")
    text = str(value)
    if re.search("[\x00\ud800-\udfff]", text):
        raise ValueError("holds a NUL or an unpaired surrogate; remove it")
    if len(text.encode()) > MAX_ARGUMENT_BYTES:
        raise ValueError("is longer than 128 KiB; put it in a file")
    return text


def _whole_number(value: Any) -> int:
    text = _text(value).strip()
    if not (match := re.fullmatch(r"([+-]?[0-9]{1,18})(\.0*)?", text)):
        raise ValueError(f"{text[:40]!r} is not a whole number")
    return int(match[1])


def _signal(value: str) -> str:
    name = "SIG" + value.upper().removeprefix("SIG")
    for known in STOP_SIGNALS:
        if known == name or value == str(signal.Signals[known].value):
            return known
    raise ValueError(f"{value[:40]!r} cannot be a notice; use one of {', '.join(STOP_SIGNALS)}")


def _gpu(text: str) -> int:
    milli = units.parse_milli(text)
    if milli > 1000 and milli % 1000:
        raise ValueError(f"{text} is neither whole GPUs nor a fraction of one; ask for {milli // 1000 + 1}")
    return milli


def _timeout(text: str) -> float:
    if not (seconds := units.parse_duration(text)):
        raise ValueError("must be longer than 0s; leave it out to take the default")
    return seconds


def _read(parse: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(_text(value)))


def matching(pattern: str, rule: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value[:40]!r} is not allowed; use {rule}")
        return value

    return AfterValidator(check)


def _typed_as(*examples: str | float) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "number"}], "examples": list(examples)})


Text = Annotated[str, BeforeValidator(_text)]
Whole = Annotated[int, BeforeValidator(_whole_number)]
Signal = Annotated[Text, AfterValidator(_signal)]
Cpu = Annotated[int, _read(units.parse_milli), PlainSerializer(units.format_milli), _typed_as(2, "500m")]
Gpu = Annotated[int, _read(_gpu), PlainSerializer(units.format_milli), _typed_as(1, 0.5)]
Memory = Annotated[int, _read(units.parse_memory), PlainSerializer(units.format_memory), _typed_as("4Gi")]
_as_duration = PlainSerializer(units.format_duration)
Duration = Annotated[float, _read(units.parse_duration), _as_duration, _typed_as("60s")]
Timeout = Annotated[float, _read(_timeout), _as_duration, _typed_as("1h30m")]
