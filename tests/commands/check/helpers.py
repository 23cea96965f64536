"""Runs the check in this process."""

from html.parser import HTMLParser

import pytest

from ds_train.commands.check.command import check
from ds_train.commands.train.preflight import preflight
from ds_train.distributed.layout.hardware import Hardware
from ds_train.errors import UserError

QUICK = ["data.workers=0", "train={steps: 2, batch_size: 4}"]


def checked(folder, *overrides, recipe="lumina/tiny", gpus=1, gib=80, samples=0, decode=0, **hosts):
    settings = preflight(str(recipe), [*overrides, f"run.dir={folder}"])
    return check(*settings, Hardware.described(gpus, gib, **hosts), samples, decode, None)


def refused(folder, *overrides, **options):
    """Training's message for a mistake, without starting a rank: the check shares its refusals."""
    with pytest.raises(UserError) as error:
        checked(folder, *overrides, **options)
    return str(error.value)


class Page(HTMLParser):
    """Its elements' names and attributes, and each text with the class of its element."""

    def __init__(self, folder):
        super().__init__()
        self.elements, self.texts, self._class = [], [], ""
        self.feed((folder / "check.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._class = dict(attributes).get("class", "")

    def handle_endtag(self, tag):
        self._class = ""

    def handle_data(self, text):
        self.texts.append((self._class, text))

    def text(self, of_class=None):
        return "".join(text for kind, text in self.texts if of_class in (None, kind))

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]
