"""Files from the real PyTorch. Tests that import this skip without it."""

import io
import zipfile

import pytest

torch = pytest.importorskip("torch")


def exported(module):
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(module, (torch.zeros(2, 2, 3, dtype=torch.float64),)), buffer)
    if not any(name.endswith("_weights_config.json") for name in zipfile.ZipFile(buffer).namelist()):
        pytest.skip("this PyTorch writes the older form of torch.export archives")
    return buffer.getvalue()
