"""--emit-to writes through to whatever is at its path, and loses nothing."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import actlab
from actlab.storage import code_files

TUNE = ("tune", "relu", "--depth", 4, "--width", 32, "--no-plots", "--emit-to")


def test_a_link_a_second_name_and_permissions_are_kept(cli, posix):
    Path("real.py").write_text("mine")
    Path("real.py").chmod(0o750)
    os.link("real.py", "twin.py")
    os.symlink("real.py", "link.py")
    cli(*TUNE, "link.py")
    assert Path("link.py").is_symlink() and stat.S_IMODE(os.stat("real.py").st_mode) == 0o750
    assert Path("twin.py").read_text() == cli(*TUNE, "-").stdout == cli(*TUNE, "/dev/stdout").stdout
    assert Path("link.py.1").read_text() == "mine" and not Path("-").exists()


def test_a_pipe_is_written_to(cli, posix):
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as threads:
        read = threads.submit(Path("pipe").read_text)
        cli(*TUNE, "pipe")
    assert "def initialize" in read.result() and Path("pipe").is_fifo() and os.listdir() == ["pipe"]


def test_a_pipe_with_no_reader_is_refused(here, posix, monkeypatch):
    os.mkfifo("pipe")
    monkeypatch.setattr(code_files, "_READER_SECONDS", 0.1)
    with pytest.raises(actlab.ActlabError, match="nothing reads"):
        code_files.write_code(Path("pipe"), b"code")


def test_a_device_is_written_to(posix):
    reader, terminal = os.openpty()
    assert code_files.write_code(Path(os.ttyname(terminal)), b"code") is None and os.read(reader, 4) == b"code"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["."], "it is a folder"),
        (["new/"], "it is a folder"),
        ([""], "it is a folder"),
        (["file/code.py"], "file is a file"),
        (["o", "--out", "o"], "makes a folder there"),
        (["o/run.json", "--out", "o"], "the result's own"),
    ],
)
def test_a_place_that_cant_take_the_file_is_refused(cli, arguments, cause):
    Path("file").touch()
    assert cause in cli(*TUNE, *arguments, code=2).stderr and os.listdir() == ["file"]


def test_the_file_may_lie_in_the_result_folder(cli):
    for _ in range(2):
        cli(*TUNE, "o/tuned.py", "--out", "o")
        assert "def initialize" in Path("o/tuned.py").read_text() and actlab.load("o").healthy
    assert os.listdir() == ["o"]


@pytest.mark.parametrize(
    ("model", "file"), [("net.py:build", "link.py"), ("net:build", "net.py"), ("net.py:build", "layers.py")]
)
def test_the_models_own_source_is_refused(cli, posix, model, file):
    pytest.importorskip("torch")
    Path("layers.py").write_text("import torch\nlayer = torch.nn.Linear(4, 4)")
    Path("net.py").write_text("from layers import layer\ndef build(): return layer")
    os.symlink("net.py", "link.py")
    before = Path(file).read_text()
    assert "the model comes from that file" in cli("fix", model, "--input", "8,4", "--emit-to", file, code=2).stderr
    assert Path(file).read_text() == before
