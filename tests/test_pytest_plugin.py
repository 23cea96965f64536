import json
import shutil
import subprocess
import sys

from tests.helpers import ROOT


def test_reference_tests_read_the_folder_that_they_are_given(tmp_path):
    folder = shutil.copytree(ROOT / "tests/reference/lumina", tmp_path / "lumina")
    case = json.loads((folder / "case.json").read_text())
    (folder / "case.json").write_text(json.dumps(case | {"loss": case["loss"] * 1.001}))
    arguments = ["tests/families/lumina", "-m", "reference", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *arguments, "--reference-dir", tmp_path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120).stdout
    assert "1 failed, 5 passed" in output and "test_losses[lumina]" in output
