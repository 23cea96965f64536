"""No secret reaches a file or the terminal, and no name or caption acts on the terminal."""

import gzip
import json
import random
import sys

import pytest

from ds_train.commands.train.preflight import preflight
from ds_train.errors import UserError
from ds_train.redaction import HIDDEN, redacted, without_secrets
from tests.helpers import image_bytes, run_ranks, write_files, write_image_shards
from tests.servers import serving

pytestmark = pytest.mark.timeout(250)


def main(arguments):
    from ds_train import cli

    sys.argv = ["ds-train", *map(str, arguments)]
    cli.main()


def command(*arguments, status=0):
    outcome = run_ranks(1, main, arguments)
    assert outcome.status == status, outcome.output
    return outcome.output


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("abfs://box/x.tar?sv=1&sig=SECRET", "abfs://box/x.tar"),
        ("s3://KEY:SEC/RETSECRET@bucket/x.tar", "s3://bucket/x.tar"),
        ("https://me:pa/SECRET@host/x.tar", "https://host/x.tar"),
        ("HTTPS://host/x.tar?token=SECRET", "HTTPS://host/x.tar"),
        ("https://SECRET@host:8080/x.tar?SECRET", "https://host:8080/x.tar"),
        ("https://me:SECRET@host/x.tar?user=a@b&sig=SECRET", "https://host/x.tar"),
        ("gs://b/{0..9}.tar?token=SECRET", "gs://b/{0..9}.tar"),
        ("zip://*.tar::sftp://me:SECRET@host/a.zip", "zip://*.tar::sftp://host/a.zip"),
        ("s3://bucket/00?.tar", None),
        ("abfs://box@account.dfs.core.windows.net/x.tar", None),
        ("hf://datasets/me/mine@main/x.tar", None),
        ("http://[::1]:8080/a@2x.tar", None),
        ("http://minio:9000/a@2x.tar", None),
    ],
)
def test_urls_of_any_scheme_lose_their_secrets_and_nothing_else(url, shown):
    assert without_secrets(f"cannot read '{url}'.") == f"cannot read '{shown or url}'."
    stored = redacted({"path": url})
    assert (HIDDEN in stored["path"]) == bool(shown) and redacted(stored) == stored


def test_a_password_may_hold_any_character():
    rng = random.Random(0)
    for _ in range(2000):
        password = "p" + "".join(rng.choices("aZ9/+=:@#%& '\"!", k=rng.randrange(12)))
        if " " not in password.partition("@")[2]:
            assert without_secrets(f"ftp://me:{password}@host/x.tar") == "ftp://host/x.tar"


def test_a_url_inside_a_prompt_is_no_secret():
    recipe = {"captions": {"system_prompt": "As at https://host/guide?page=2, draw"}}
    assert redacted(recipe) == recipe


def test_no_command_leaks_a_secret_and_a_renewed_one_resumes(tmp_path, small, monkeypatch):
    work, www = tmp_path / "work", write_image_shards(tmp_path / "www", [8, 4])
    for name in ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "SECRET" * 7)
    monkeypatch.setenv("DS_TRAIN_CACHE", str(work / "indexes"))
    rows = [{"file_name": "https://me:SECRET@host/a.png?sig=SECRET"}, {"file_name": "a.png"}]
    listing = "\n".join(json.dumps(row | {"text": "a"}) for row in rows)
    folder = write_files(tmp_path / "folder", {"metadata.jsonl": listing, "a.png": image_bytes()})

    with serving(www) as server:

        def settings(secret, steps):
            url = server.url.replace("://", f"://me:{secret}@") + "/00{}.tar?sig=" + secret
            return [
                *small,
                f"data={{sources: ['{url.format(0)}', {folder}], max_skipped: 0.5}}",
                f"validation.sources=['{url.format(1)}']",
                f"evaluation.command=['true', --key, {secret}]",
                *("export={}", "log.wandb={project: a, offline: true}", "profile.start=1"),
                *(f"run.dir={work / 'run'}", f"train.steps={steps}"),
            ]

        outputs = [
            command("train", "lumina/tiny", *settings("SECRET", 2)),
            command("train", "lumina/tiny", *settings("SECRET2", 3)),
            command("check", "lumina/tiny", *settings("SECRET3", 4)),
            command("cache", "lumina/tiny", work / "cache", *settings("SECRET", 2)),
            command("sample", work / "run", "--prompt=a", "--out", work / "samples"),
            command("export", work / "run", work / "export"),
            command("shards", folder, work / "shards"),
        ]
        (www / "000.tar").unlink()
        outputs.append(command("train", "lumina/tiny", *settings("SECRET", 4), status=2))
    outputs.append(command("train", "lumina/tiny", "evaluation.command=a --key SECRET", status=2))
    outputs.append(command("train", "lumina/tiny", "evaluation.command=[a -k SECRET]", status=2))
    assert outputs[1].count("changed") == 1 and "step 3/3" in outputs[1]
    assert not [output for output in outputs if "SECRET" in output]
    files = {file: file.read_bytes() for file in work.rglob("*") if file.is_file()}
    files |= {file: gzip.decompress(files[file]) for file in files if file.suffix == ".gz"}
    assert {".wandb", ".gz", ".html", ".tar"} <= {file.suffix for file in files}
    assert not [file for file, content in files.items() if b"SECRET" in content]
    for name in ("run", "cache"):
        with pytest.raises(UserError, match="holds no secrets"):
            preflight(str(work / name / "recipe.yaml"), [])


def test_a_runs_own_recipe_keeps_the_secret_that_its_user_put_there(tmp_path, small):
    command("train", "lumina/tiny", *small, "train.steps=1", f"run.dir={tmp_path}")
    recipe = tmp_path / "recipe.yaml"
    text = recipe.read_text().replace("evaluation: null", "evaluation: {command: ['true', MINE]}")
    recipe.write_text(text)
    command("train", recipe, "train.steps=2")
    assert recipe.read_text() == text


def test_names_and_prompts_reach_the_terminal_as_text(tmp_path, small):
    codes = "\x1b]0;title\x07\x1b[2J\r\x9b\u202e"
    files = {f"{n}.png": image_bytes() for n in range(3)} | {f"{n}.txt": "a" for n in range(3)}
    folder = write_files(tmp_path / "in", files | {f"{codes}.png": "", f"{codes}.txt": "a"})
    settings = [*small, f"data.sources=[{folder}]", f"run.dir={tmp_path / 'run'}", "train.steps=1"]
    for output in (
        command("shards", folder, tmp_path / "out"),
        command("train", "lumina/tiny", *settings, status=2),
        command("train", "lumina/tiny", *settings, "data.max_skipped=1"),
        command("sample", tmp_path / "run", "--prompt", codes, "--out", tmp_path / "samples"),
    ):
        assert r"\x1b[2J\r\x9b\u202e" in output and not set("\x1b\x07\x9b\u202e") & set(output)


def test_a_name_cannot_forge_a_line_of_a_report(tmp_path, small):
    name = "a\nFinished\u200b"
    files = {"0.png": image_bytes(), "0.txt": "a", f"{name}.png": "", f"{name}.txt": "a"}
    folder = write_files(tmp_path / "in", files)
    settings = [*small, f"data={{sources: [{folder}], max_skipped: 1}}", "train.steps=1"]
    for output in (
        command("shards", folder, tmp_path / "out"),
        command("check", "lumina/tiny", *settings, f"run.dir={tmp_path / 'run'}"),
        command("train", "lumina/tiny", *settings, f"run.dir={tmp_path / 'run'}"),
    ):
        assert r"a\nFinished\u200b" in output and name not in output
