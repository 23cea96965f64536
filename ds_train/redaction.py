"""Keeps credentials out of messages, and out of the recipes that runs store. Imports no torch."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<hidden>"
"""Stands for a secret in a stored recipe, so that none is run as if it were complete."""

_URL_VALUE = re.compile(r"\s*(\w+::)*[a-z][\w+.-]*://", re.I)
# A password may hold any character. A port is no password, nor is the rest of a chain of URLs.
_PASSWORD = r"[^\s/:@\[]*:(?!:|\d{2,5}\b).*?@(?:[^\s?]*@)?"
_CREDENTIALS = re.compile(rf"\b([a-z][\w+.-]{{0,31}})://({_PASSWORD}|[^\s/?]*@)", re.I)
_WITH_CONTAINER = ("abfs", "abfss", "az", "wasb", "wasbs")  # as in abfs://container@account
# Outside HTTP, a question mark without a key and a value is a wildcard.
_QUERY = re.compile(r"(https?://[^\s?#]*(?=[?#])|://\S*?(?=\?[\w.-]+=))[?#]\S*[^\s'\".,:)\]]", re.I)


def without_secrets(text: str, mark: str = "") -> str:
    """Drops the credentials and the queries of the URLs in it, or puts `mark` in their place."""

    def host_alone(match: re.Match[str]) -> str:
        if match[1].lower() in _WITH_CONTAINER and ":" not in match[2]:
            return match[0]
        return f"{match[1]}://{mark}@" if mark else f"{match[1]}://"

    return _QUERY.sub(rf"\1?{mark}" if mark else r"\1", _CREDENTIALS.sub(host_alone, text))


def secrets_of(url: str) -> list[str]:
    """The parts that a client library's error may quote apart from their URL, longest first."""
    credentials = (match[2].removesuffix("@") for match in _CREDENTIALS.finditer(url))
    parts = [part for each in credentials for part in (each, *re.split("[:/@]", each))]
    query = url.partition("?")[2]
    parts += [query, *(pair.partition("=")[2] for pair in query.split("&"))]
    return sorted((part for part in parts if len(part) > 3), key=len, reverse=True)


def redacted(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's values as they are stored and shown. A URL inside a prompt stays as it is."""
    values = _with_hidden_urls(dict(recipe))
    jobs = values.get("evaluation")
    if isinstance(jobs, dict) and isinstance(command := jobs.get("command"), list):
        jobs["command"] = [command[0], HIDDEN] if len(command) > 1 else command
    return values


def hidden_keys(value: Any, key: str = "") -> Iterator[str]:
    """Those that a stored recipe has no value for."""
    if key == "evaluation.command" and HIDDEN in value:
        yield key
    elif isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from hidden_keys(inner, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, str) and _URL_VALUE.match(value) and HIDDEN in value:
        yield key


def _with_hidden_urls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_hidden_urls(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_hidden_urls, value))
    is_url = isinstance(value, str) and _URL_VALUE.match(value)
    return without_secrets(value, HIDDEN) if is_url else value
