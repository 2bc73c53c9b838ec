"""`jaxflash info`, `check` and `demo`."""

import dataclasses
import subprocess
import sys

import jax
import pytest

import jaxflash
from jaxflash.cli import check, machine, main
from jaxflash.cli.accuracy import Trial

SMALL = Trial((1, 20, 2, 16), (1, 20, 1, 16), gradients=("value",))


def _check(monkeypatch, trial):
    monkeypatch.setattr(check, "_trials", lambda: {"small": trial})
    return main(["check", "--implementation", "cpu"])


def test_info_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "jaxflash", "info"], text=True)
    assert f"jax {jax.__version__}" in output
    status = {line.split()[0]: line for line in output.splitlines() if line.strip()}
    assert " available (kernel" in status["cpu"]
    assert ("unavailable" in status["cuda"]) != machine.has_nvidia_gpu()


def test_check_passes_a_right_backend(monkeypatch, capsys):
    assert _check(monkeypatch, SMALL) == 0
    assert "1 passed, 0 failed" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.03, float("nan")])
def test_check_fails_a_wrong_backend(monkeypatch, capsys, factor):
    def wrong(implementation, **arguments):
        return jaxflash.attention(**arguments) * (factor if implementation == "cpu" else 1)

    assert _check(monkeypatch, dataclasses.replace(SMALL, function=wrong, gradients=())) == 1
    assert "0 passed, 1 failed" in capsys.readouterr().out


def test_check_fails_when_a_named_backend_is_missing(capsys):
    if machine.has_nvidia_gpu():
        pytest.skip("needs a machine with no NVIDIA GPU")
    assert main(["check", "--implementation", "cuda"]) == 1
    assert "cuda is unavailable" in capsys.readouterr().out


@pytest.mark.slow
def test_whole_check(capsys):
    assert main(["check", "--implementation", "cpu"]) == 0
    assert "16 passed, 0 failed, 0 refused" in capsys.readouterr().out


@pytest.mark.slow
def test_demo(capsys):
    assert main(["demo", "--tokens", "200"]) == 0
    output = capsys.readouterr().out
    assert output.count("d_sinks") == 2
    assert "TFLOP/s" in output
