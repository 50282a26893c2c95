"""Julia values as both kinds of file are read: structs, arrays (`Stored`, in Julia's shapes) and `None`."""

from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from cuprnn.convert._assemble import Fields
from cuprnn.convert._found import Stored

_T = TypeVar("_T")


@dataclass(eq=False)
class Struct:
    """Anything that holds other values. Fields without a name are numbered from 1.

    `kind` is the type's dotted name. Tuples, named tuples, vectors and dictionaries have none.
    """

    kind: str = ""
    fields: Fields = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.kind.rpartition(".")[2]

    @property
    def is_from_flux(self) -> bool:
        return "Flux" in self.kind.split(".")[:-1]


Julia: TypeAlias = Struct | Stored | str | None


def numbered(values: list[_T]) -> dict[str, _T]:
    return {str(position): value for position, value in enumerate(values, start=1)}


def kind_of(type_name: str) -> str:
    return "" if type_name in ("Core.Tuple", "Core.NamedTuple") else type_name
