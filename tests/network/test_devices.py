import subprocess
import sys

import pytest
import torch

from fp4mix.errors import InputError
from fp4mix.network.pool import choose_device


def test_cuda_without_a_device_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match=r"no CUDA device.*--device cpu"):
        choose_device("cuda")


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_gpu_without_triton_is_refused(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choose_device("cpu").type == "cpu"
    with pytest.raises(InputError, match=r"pip install triton.*--device cpu"):
        choose_device(name)


def test_the_command_ends_quietly_with_triton_loaded():
    pytest.importorskip("triton")
    code = "import triton; from fp4mix.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "recipes"], capture_output=True, text=True, check=True)
    assert done.stderr == ""
