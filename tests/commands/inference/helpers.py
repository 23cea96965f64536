"""Runs the commands through their flags, in this process."""

from ds_train.cli import app
from tests.helpers import ROOT

V1 = ROOT / "tests/fixtures/v1"
LUMINA, LLADA2, NANOVLM = V1 / "run", V1 / "text/llada2", V1 / "text/nanovlm"
BAGEL, MODUS = V1 / "unified/bagel", V1 / "unified/modus"


def run(*arguments):
    app([str(each) for each in arguments], standalone_mode=False)
