import sys
import textwrap

import pytest

import epaudit

HEAD = """
import os, sys, numpy as np, onnxruntime as ort
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
x = lambda seed, rows=2: np.random.default_rng(seed).standard_normal((rows, 16), np.float32)
"""


@pytest.fixture
def app(tmp_path, layers, monkeypatch):
    """Writes app.py beside model.onnx, and gives the command."""
    monkeypatch.chdir(tmp_path)

    def write(text, env=None):
        (tmp_path / "app.py").write_text(HEAD + textwrap.dedent(text), encoding="utf-8")
        return [str(env.python if env else sys.executable), "app.py"]

    return write


@pytest.fixture
def only():
    """Runs a program of one session, and gives the audit of that."""

    def run(command, **keywords):
        found = epaudit.run(command, **keywords)
        assert not found.errors
        (audit,) = found.audits
        assert audit.exit_code == found.exit_code
        return audit

    return run
