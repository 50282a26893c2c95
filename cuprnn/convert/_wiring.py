"""How a model calls its recurrent layers: one description for every format, and what makes a plain chain."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

_NAMED = 8


class Other(NamedTuple):
    """A layer or operator that is not one of the recurrent layers. `kind` is its class, if that is known."""

    name: str
    kind: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}".lstrip() if self.name else self.kind


class Mask(NamedTuple):
    """The steps that a layer skips. Layers that get the same mask have the same `origin`.

    Attributes:
        origin: What makes it, such as `Masking 'masking'` or `the input 'lengths'`.
        value: Set where the layer's own x shows the mask: a step is skipped if all its features equal this.
        is_lengths: It is one length for each sequence.
        skipped: At a skipped step, y is `"zeros"` or is `"repeated"`, and the state is kept. With `"reset"`,
            y and the state become zeros.
        parts: For layers that are taken as one `Stack`, how many of its lowest parts get the mask. 0 is all.
    """

    origin: str
    value: float | None = None
    is_lengths: bool = False
    skipped: Literal["zeros", "repeated", "reset"] = "zeros"
    parts: int = 0


class State(NamedTuple):
    """An initial state that is neither zeros nor among the weights.

    Attributes:
        origin: What gives it, such as `LSTM 'encoder'` or `the input 'h0'`.
        is_input: The model's caller passes it, as cuprnn's does. Otherwise the model computes it.
    """

    origin: str
    is_input: bool = False


@dataclass(frozen=True, kw_only=True)
class Wiring:
    """How the model calls a recurrent layer. The defaults say that the file does not record it.

    What does nothing at inference, such as dropout, is left out. So is a change in the order of axes.

    Attributes:
        sources: The nearest recurrent layers that its x comes from, as indices of `inspect`'s list.
            Empty for the model's input, and `None` where the file does not record it.
        before: What lies between those and this layer. Where `sources` is `None`, what the file holds between
            the previous recurrent layer and this one.
        after: What follows it and leads to no other recurrent layer.
        mask: The steps that it skips.
        state: Where its initial state comes from.
        axes: The order of batch, time and input features in the model's x, such as `"BTI"`. Empty if unknown.
        last_only: The model goes on with its final h alone.
        flips_y: The model goes on with its y flipped in time, where cuprnn keeps y aligned with x.
    """

    sources: tuple[int, ...] | None = None
    before: tuple[Other, ...] = ()
    after: tuple[Other, ...] = ()
    mask: Mask | None = None
    state: State | None = None
    axes: str = ""
    last_only: bool = False
    flips_y: bool = False

    def shifted(self, count: int) -> "Wiring":
        """The same, once `count` other layers are listed first."""
        return dataclasses.replace(self, sources=self.sources and tuple(at + count for at in self.sources))


def listing(things: Iterable[object]) -> str:
    """The first few, and how many more there are."""
    words = list(map(str, things))
    rest = len(words) - _NAMED
    return ", ".join(words[:_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def gap(names: Sequence[str], wirings: Sequence[Wiring], below: int, above: int) -> str | None:
    """What the file shows that running one layer on the other's y would leave out.

    A mask of single steps may end between them, which `joined` records.
    """
    lower, upper, first, second = wirings[below], wirings[above], repr(names[below]), repr(names[above])
    if upper.sources is not None and upper.sources != (below,):
        feeders = listing(repr(names[at]) for at in upper.sources) or "the model's input"
        through = f" through {listing(upper.before)}" if upper.before else ""
        if lower.sources == (above,):
            return f"{second} comes before {first} in the model"
        beside = ": they are parallel branches" if upper.sources == lower.sources else ""
        return f"{second} is fed by {feeders}{through}, not by {first} alone{beside}"
    if upper.sources is not None and upper.before:
        return f"the model has {listing(upper.before)} between {first} and {second}"
    if lower.last_only:
        return f"{first} hands on only its final h"
    if upper.sources is None:
        skipped = wirings[below + 1 : above + 1]
        between = [*lower.after, *(other for each in skipped for other in each.before)]
        return f"the file has {listing(between)} between {first} and {second}" if between else None
    if upper.state and not upper.state.is_input:
        return f"{second} takes its initial state from {upper.state.origin}"
    if lower.mask and not (upper.mask or lower.mask.is_lengths or lower.mask.skipped == "reset"):
        return None
    masks = [f"a mask from {each.mask.origin}" if each.mask else "no mask" for each in (lower, upper)]
    if masks[0] != masks[1]:
        return f"{first} gets {masks[0]}, but {second} gets {masks[1]}"
    return None


def joined(chain: Sequence[Wiring]) -> Wiring:
    """The wiring of layers that run in turn, as if they were one."""
    first, last, masks = chain[0], chain[-1], [each.mask for each in chain if each.mask]
    ends = len(masks) < len(chain) and last.sources is not None
    return dataclasses.replace(
        first,
        after=last.after,
        mask=first.mask and first.mask._replace(skipped=masks[-1].skipped, parts=len(masks) * ends),
        state=next((each.state for each in chain if each.state), None),
        last_only=last.last_only,
        flips_y=sum(each.flips_y for each in chain) % 2 == 1,
    )
