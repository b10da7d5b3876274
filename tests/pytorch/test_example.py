import importlib.util
import re
from pathlib import Path

import pytest

from support.ssp_run import ssp_run


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_the_example_learns():
    output = ssp_run("-n", 2, Path(__file__).parents[2] / "examples/train_torch.py").stdout
    assert float(re.search(r"epoch 4 test error (\S+)", output)[1]) < 0.05
