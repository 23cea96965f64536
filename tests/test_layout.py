"""import-linter holds the layers, and this the size of their folders."""

from collections import Counter

from tests.helpers import ROOT


def test_no_folder_of_source_is_too_full_to_take_in():
    sizes = Counter(file.parent for file in ROOT.glob("ds_train/**/*.py"))
    assert sizes and not {folder: size for folder, size in sizes.items() if size > 15}
