import pytest

import cuprnn
from cuprnn.backends.cudnn import library


@pytest.fixture
def cudnn():
    """The real library. It loads, and makes descriptors, without a GPU."""
    try:
        return library.load()
    except cuprnn.Unsupported as error:
        pytest.skip(str(error))
