"""The report and the first samples, as one HTML file that needs nothing else."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ds_train.commands.check.report import Report, in_steps
from ds_train.commands.check.samples import Card
from ds_train.commands.check.template import PAGE, STYLE
from ds_train.distributed.layout.hardware import in_bytes
from ds_train.errors import UserError
from ds_train.files import replacing
from ds_train.terminal import printable_line

_MARK = b": ds-train check</title>"


def check_page_path(path: Path) -> None:
    """Only an earlier page is replaced."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"--out takes the name of an .html file, such as check.html, not {path}.")
    if path.exists() and _MARK not in path.read_bytes():
        raise UserError(f"{path} was not written by ds-train check. Give --out another name.")


def write_page(path: Path, report: Report, cards: Sequence[Card]) -> None:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "bytes": in_bytes,
        "steps": in_steps,
        "name": printable_line,
        "number": "{:,}".format,
        "rounded": lambda count: f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count:,}",
        "percent": "{:.1%}".format,
    }
    groups: dict[str, Counter[str]] = {}
    for (group, bucket), count in report.data.survey.buckets.most_common():
        if group or bucket:
            groups.setdefault(group, Counter())[bucket] = count
    html = environment.from_string(PAGE).render(
        style=STYLE, report=report, need=report.need, data=report.data, groups=groups, cards=cards
    )
    with replacing(path) as scratch:
        scratch.write_text(html, encoding="utf-8", errors="backslashreplace")
