"""GemLite in Triton's interpreter. It asks about the GPU as it is imported, and times its tiles on it."""

import itertools
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "serving-kernels"))

from interpreted import triton

countdown = itertools.count(0, -1)


def last_is_fastest(_kernel, quantiles):
    """The autotuner then runs nothing, and picks the last tiles on GemLite's list, which are large."""
    return [next(countdown)] * len(quantiles)


driver = MagicMock(get_benchmarker=lambda: last_is_fastest)
driver.utils.get_device_properties.return_value = {"max_shared_mem": 101_376}
triton.runtime.driver.set_active(driver)
device = MagicMock(multi_processor_count=1)
device.name = "interpreter"
with patch.multiple(torch.cuda, get_device_capability=lambda: (8, 0), get_device_properties=lambda _: device):
    from gemlite import DType, GemLiteLinear

__all__ = ["DType", "GemLiteLinear"]
