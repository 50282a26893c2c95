"""A model's folder or file in a zip or tar archive. Stable-Baselines3 and NeMo save their models so."""

import functools
import tarfile
from collections.abc import Callable
from typing import IO, cast

from cuprnn.convert._formats.entry import main_file
from cuprnn.convert._found import Contents
from cuprnn.convert._guards import Budget, Damaged, within
from cuprnn.convert._paths import Member
from cuprnn.convert._source import Source

_MAX_MEMBERS = 100_000
_NO_RECURRENT_POLICY = "Its policy has no LSTM; use a model that sb3-contrib's RecurrentPPO saved"


def read(source: Source) -> Contents:
    main = main_file(Member.root(_zip_members(source) if source.is_zip else _tar_members(source)))
    with within(f"it holds {main.name}"):
        contents = source.nested(main).contents()
    if main.name == "policy.pth":
        return contents._replace(format="Stable-Baselines3", absence=_NO_RECURRENT_POLICY)
    return contents


def _zip_members(source: Source) -> dict[str, Callable[[], bytes]]:
    def read_member(name: str) -> bytes:
        source.expansion.spend(source.zip.size(name), name)
        return source.zip.read(name)

    Budget(_MAX_MEMBERS).spend(len(source.zip.names))
    return {name: functools.partial(read_member, name) for name in source.zip.names if name[-1:] not in "/\\"}


class _Bounded:
    """A file itself would allocate whatever size a damaged header asks for."""

    def __init__(self, source: Source) -> None:
        self._source, self.seek, self.tell = source, source.file.seek, source.file.tell
        self.seek(0)

    def read(self, count: int) -> bytes:
        return self._source.file.read(min(count, self._source.size))


def _tar_members(source: Source) -> dict[str, Callable[[], bytes]]:
    members: dict[str, Callable[[], bytes]] = {}
    budget = Budget(_MAX_MEMBERS)
    with tarfile.open(fileobj=cast("IO[bytes]", _Bounded(source)), mode="r:") as archive:
        for member in archive:
            budget.spend()
            if member.isreg() and not member.issparse():  # links are never followed
                members[member.name] = functools.partial(
                    source.read, member.offset_data, member.size, member.name
                )
    # tarfile also stops at a header that is cut or damaged, and the model's configuration may lie behind it.
    if any(source.read(archive.offset, tarfile.BLOCKSIZE, "the end of the archive")):
        raise Damaged(f"the tar header at offset {archive.offset:,} is damaged")
    return members
