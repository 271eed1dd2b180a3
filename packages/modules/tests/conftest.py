"""Tests run on the CPU, or on a GPU with QKIT_TEST_DEVICE=cuda. None needs a network."""

import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"
if os.environ.get("QKIT_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
from qkit_modules.cli import main
from tiny import TEXT, save_tiny


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    return os.environ.get("QKIT_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT, "utf-8")
    return path


@pytest.fixture
def qkit(monkeypatch, capsys, device):
    """Runs the command. Returns what it printed, or raises SystemExit with its one line of complaint."""

    def run(*arguments):
        on_device = [] if "--device" in arguments or arguments[0] in ("inspect", "export") else ["--device", device]
        monkeypatch.setattr(sys, "argv", ["qkit", *map(str, arguments), *on_device])
        capsys.readouterr()
        try:
            main()
        except SystemExit as done:
            if done.code:
                if "\n" in str(done.code):
                    pytest.fail("the complaint takes more than one line")
                raise
        return capsys.readouterr()

    return run
