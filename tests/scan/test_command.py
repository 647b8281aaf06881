import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from anyshard.scan.nesting import MAX_NESTING, MAX_TOKENS
from anyshard.scan.sources import MAX_BYTES
from scan.scanning import FAIRSCALE, FSDP1, report_of, scan, write

UNREADABLE = {
    "not valid Python 3, near line 2": "print 'old'\n",
    "not valid Python 3": "f(\n",
    "not UTF-8": "x = '\xe9'\n",
    "is over": "#" * MAX_BYTES,
    "line 2 nests": "(" * 5000 + ")" * 5000,
    "chains": "x = 1" + " + 1" * 5000,
    "more than": "if a: pass\n" + "elif a: pass\n" * 5000,
    "tokens": "\n" * MAX_TOKENS,
    "leads through more than 200": "".join(f"a{i + 1} = a{i}\n" for i in range(300)),
    "too many ways": "".join(f"a = b\na.c{i}\n" for i in range(400)),
}
DEEP = {
    "lambdas": "lambda a, b: " * 20000 + "1",
    "defaults": "lambda a, b=" * 5000 + "1" + ": 1" * 5000,
    "loops": "[a " + "for a, b in c " * 5000 + "]",
    "chains in brackets": "(" * 90 + "a" + (" + 1" * 90 + ")") * 90,
    "an f-string": 'f"{' + "-" * 20000 + 'a}"',
    "after a quoted brace": "f\"{'}' + " + "-" * 20000 + 'a}"',
}


@pytest.mark.parametrize("kind", DEEP)
def test_no_kind_of_depth_reaches_the_parser(kind, tmp_path):
    write(tmp_path, {"deep.py": FSDP1 + DEEP[kind]})
    result = scan(tmp_path / "deep.py")
    assert (result.exit_code, "line 2 nests" in result.output) == (2, True)


def test_wide_code_is_not_deep(tmp_path):
    lines = ["[" + "lambda a, b: a + b, " * 300 + "]", "f'{{" + "[a]: {a.b}, " * 300 + "}}'", "FSDP"]
    write(tmp_path, {"wide.py": FSDP1 + "\n".join(lines)})
    assert [each["line"] for each in report_of(tmp_path / "wide.py")["findings"]] == [1, 4]


def calls_made(*arguments):
    counter = itertools.count()
    sys.setprofile(lambda *event: next(counter))
    try:
        scan(*arguments)
    finally:
        sys.setprofile(None)
    return next(counter)


def test_the_work_grows_in_step_with_the_file(tmp_path):
    traps = "m = FSDP(m)\ns = m.state_dict()\ntorch.nn.utils.clip_grad_norm_(m.named_parameters())\n"
    traps += "torch.amp.GradScaler()\n"
    write(tmp_path, {f"{count}.py": f"{FSDP1}import torch  # weight_decay\n{traps * count}" for count in (1, 20, 100)})
    _, small, large = (calls_made(tmp_path / f"{count}.py") for count in (1, 20, 100))
    assert large < 5.2 * small


@pytest.mark.parametrize("reason", UNREADABLE)
def test_a_file_that_cannot_be_parsed_is_reported_and_skipped(reason, tmp_path):
    write(tmp_path, {"bad.py": (FSDP1 + UNREADABLE[reason]).encode("latin-1"), "good.py": FSDP1})
    report = report_of(tmp_path)
    assert [each["file"] for each in report["findings"]] == [str(tmp_path / "good.py")]
    assert [(each["file"], reason in each["reason"]) for each in report["skipped"]] == [
        (str(tmp_path / "bad.py"), True)
    ]
    alone = scan(tmp_path / "bad.py")
    assert (alone.exit_code, reason in alone.output) == (2, True)


def test_code_just_within_the_limit_is_scanned(tmp_path):
    depth = MAX_NESTING - 10
    lines = ["[" * depth + "FSDP" + "]" * depth, "FSDP" + " + 1" * depth, "if FSDP: pass" + "\nelif a: pass" * depth]
    write(tmp_path, {"deep.py": FSDP1 + "\n".join(lines)})
    assert [each["line"] for each in report_of(tmp_path)["findings"]] == [1, 2, 3, 4]


def test_clean_code_and_installed_packages_give_no_finding(tmp_path):
    write(tmp_path, {"a.py": "import torch  # no fairscale", "env/pyvenv.cfg": "", "env/b.py": FSDP1, "c.txt": FSDP1})
    os.mkfifo(tmp_path / "pipe.py")
    result = scan(tmp_path)
    assert (result.exit_code, result.output.splitlines()[1]) == (0, "0 use(s) and 0 trap(s) in 1 file(s).")


def test_bad_paths(tmp_path):
    write(tmp_path, {"notes.ipynb": "{}"})
    for name, reason in (("missing.py", "does not exist"), ("notes.ipynb", "not a Python file")):
        result = scan(tmp_path / name)
        assert (result.exit_code, reason in result.output) == (2, True)


def test_file_names_stay_text(tmp_path):
    write(tmp_path, {"[red]a\x1b[0m.py": FSDP1})
    assert f"\n{tmp_path}/[red]a\\x1b[0m.py:1: fsdp1: FullyShardedDataParallel -> " in scan(tmp_path, "-v").output


def run_without(module, *arguments):
    code = f"import sys; sys.modules[{module!r}] = None; from anyshard.cli import main; main()"
    command = [sys.executable, "-c", code, "scan", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_it_needs_no_torch_and_runs_no_code(tmp_path):
    write(tmp_path, {"a.py": f"open({str(tmp_path / 'ran')!r}, 'w')\n{FAIRSCALE}"})
    done = run_without("torch", tmp_path, "--fix")
    assert (done.returncode, done.stderr, os.listdir(tmp_path)) == (0, "", ["a.py"])
    assert "a.py: rewritten" in done.stdout


def test_a_missing_libcst_is_named(tmp_path):
    done = run_without("libcst", tmp_path)
    assert (done.returncode, "pip install libcst" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_the_manuals_example_is_real_output(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "scan.md").read_text(encoding="utf-8")
    blocks = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"train.py": blocks["python"]})
    assert scan("train.py").output == blocks["text"]
