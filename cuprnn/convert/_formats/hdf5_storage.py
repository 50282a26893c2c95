"""What is checked before h5py reads a dataset."""

import math
from typing import Any

from cuprnn.convert._guards import Damaged, check_expansion, check_span

_BUILT_IN_FILTERS = {1, 2, 3, 32000}  # deflate, shuffle, checksum, lzf; others make HDF5 load plug-ins


def check_storage(dataset: Any, file_size: int, name: str) -> None:
    """The dataset's values must be in this file, and reading them must load no code."""
    storage = dataset.id.get_create_plist()
    if storage.get_external_count() or dataset.is_virtual:
        raise Damaged(f"{name} is stored in another file, which is not read")
    filters = {storage.get_filter(index)[0] for index in range(storage.get_nfilters())}
    if plug_ins := filters - _BUILT_IN_FILTERS:
        raise Damaged(f"{name} needs HDF5's plug-in number {min(plug_ins)}, which is not loaded")
    width = dataset.id.get_type().get_size()
    if not filters:
        check_span(0, dataset.size * width, min(dataset.id.get_storage_size(), file_size), name)
    check_expansion(math.prod(dataset.chunks or ()) * width, file_size, name)
