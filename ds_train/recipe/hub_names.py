"""Names on the Hugging Face Hub: `owner/name`, with an optional `@revision` and `/file`."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(refs/\w+/[^/]+|[^/]+))?(?:/(.+))?")
_OF_PULL_REQUESTS = re.compile(r"refs/\w+/[^/]+")
_KEYWORDS = ("auto", "builtin")


class HubName(NamedTuple):
    repository: str
    revision: str | None = None
    file: str | None = None

    @classmethod
    def of(cls, location: str) -> "HubName | None":
        """None for a path that exists, and for what no repository could be called."""
        parts = _NAME.fullmatch(location)
        if not parts or location in _KEYWORDS or Path(location).exists():
            return None
        return cls(parts[1], parts[2] and unquote(parts[2]), parts[3])

    def __str__(self) -> str:
        name = self.repository
        if self.revision:  # any other slash would begin the file's name
            kept = "/" if _OF_PULL_REQUESTS.fullmatch(self.revision) else ""
            name += f"@{quote(self.revision, safe=kept)}"
        return f"{name}/{self.file}" if self.file else name


def split_revision(location: str) -> tuple[str, dict[str, str]]:
    """What Hugging Face's libraries take: a path or a name, and any `revision` argument."""
    name = HubName.of(location)
    if name is None or name.revision is None:
        return location, {}
    return str(name._replace(revision=None)), {"revision": name.revision}
