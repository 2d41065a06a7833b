"""Checks arguments before the native module does, whose errors name neither the argument nor the fault."""
import operator
import os
import reprlib
from collections.abc import Iterable
from typing import Any


def wrong_type(name: str, kind: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {kind}, not the {type(value).__name__} {reprlib.repr(value)}")


def as_count(name: str, value: Any, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} must be from 0 to 2**{bits} - 1, not {number}")
    return number


def as_seconds(name: str, value: Any) -> float:
    try:
        # float() would also parse text.
        seconds = float(value if hasattr(value, "__float__") else operator.index(value))
    except (TypeError, ValueError, OverflowError):
        raise wrong_type(name, "a number of seconds", value) from None
    if not seconds >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, not {seconds}")
    return seconds


def as_flag(name: str, value: Any) -> bool:
    # A string has no __bool__, so "false" is refused rather than true.
    try:
        return bool(value.__bool__())
    except (AttributeError, ValueError, RuntimeError):
        raise wrong_type(name, "True or False", value) from None


def as_text(name: str, value: object) -> bytes:
    if isinstance(value, (bytes, bytearray)):
        return bytes(value)
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} must be valid Unicode, not {reprlib.repr(value)}") from None


def as_texts(name: str, values: object) -> list[bytes]:
    if isinstance(values, (str, bytes)):
        raise TypeError(f"{name} must be a list of strings, not one string")
    if not isinstance(values, Iterable):
        raise wrong_type(name, "a list of strings", values)
    return [as_text(f"each of {name}", value) for value in values]


def as_choice(name: str, value: object, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {reprlib.repr(value)}")
    return value


def as_optional_path(name: str, value: object) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise wrong_type(name, "a path", value)
    path = os.fsencode(value)
    if b"\0" in path:
        raise ValueError(f"{name} must be a path, and cannot hold a null character")
    return path


def require_callable(name: str, value: object) -> None:
    if not callable(value):
        raise wrong_type(name, "a function", value)
