import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import ds_train
from tests.commands.inference.helpers import NANOVLM
from tests.helpers import ROOT, image_bytes


def test_the_import_is_instant():
    code = "import sys, ds_train; ds_train.fit; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.timeout(200)
def test_the_quick_start(tmp_path, monkeypatch, small, baseline, capsys):
    monkeypatch.setattr(sys, "argv", ["", *small, f"run.dir={tmp_path}"])
    run = runpy.run_path(str(ROOT / "examples/quick_start.py"))["run"]
    np.testing.assert_allclose([line["loss"] for line in run.metrics], baseline.curve(), rtol=1e-4)
    assert run.checkpoints == [tmp_path / "checkpoints/step-00000020"] and run.best is None
    assert Image.open(tmp_path / "triangle.png").size == (32, 32)
    assert "Finished at step 20" in capsys.readouterr().out


def test_a_mistake_in_training_is_raised(tmp_path):
    with pytest.raises(ds_train.UserError, match=r"^data.sources: nothing matches gone"):
        ds_train.fit("lumina/tiny", "data.sources=[gone]", f"run.dir={tmp_path}", nproc=2)


def test_a_prompt_is_a_text_or_a_dict(tmp_path):
    model = ds_train.load(NANOVLM, "sample={max_tokens: 6, temperature: 1}")
    (file := tmp_path / "a.png").write_bytes(image_bytes(mode="L", color=90))
    same = [
        {"prompt": "a", "image": file},
        {"prompt": "a", "images": [Image.open(file)]},
        {"messages": [{"role": "user", "content": "a"}], "image": str(file)},
    ]
    assert len({model.generate(each, seed=3) for each in same}) == 1
    first, repeated = model.generate(["a", "a"])
    assert [first, repeated] == [model.generate("a"), model.generate({"prompt": "a", "seed": 1})]
    assert first != repeated
    for prompt, message in [({"promt": "a"}, "Did you mean 'prompt'"), (["a"], "a text or a dict")]:
        with pytest.raises(ds_train.UserError, match=message):
            model.generate([prompt])
