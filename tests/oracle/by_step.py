"""Any cell, by calling its `step` on arrays."""

import numpy as np

from cuprnn._compiler import hooks
from cuprnn._compiler.step import FIRST_NOISE


class Twice(np.ndarray):
    """A batch, and under it the same batch as it is with a masked h. A matrix product takes the second."""

    def __array_ufunc__(self, ufunc, method, *args, out=None, **kwargs):
        args = [np.asarray(arg) if isinstance(arg, Twice) else arg for arg in args]
        if ufunc is np.matmul and args[1].ndim == 2:
            args[0] = np.concatenate(np.split(args[0], 2)[1:] * 2)
        return getattr(ufunc, method)(*args, **kwargs).view(Twice)

    def __array_function__(self, function, types, args, kwargs):
        result = super().__array_function__(function, types, args, kwargs)
        return result.view(Twice) if isinstance(result, np.ndarray) else result


class Helpers:
    """Takes the place of a trace: noise comes from `words(purpose, width)`, and `hold` is `stop_gradient`."""

    def __init__(self, words, hold, copies, named=()):
        self.words, self.hold, self.copies, self.taps, self.draws = words, hold, copies, {}, 0
        self.is_named = named.__contains__

    def apply(self, op, a):
        return self.hold(a) if op == "stop_gradient" else 1 / (1 + np.exp(-a))

    def is_named(self, size):
        return False

    def tap(self, name, value):
        self.taps[name] = value

    def uniform(self, like):
        words = self.words(FIRST_NOISE + self.draws, like[0].size)
        self.draws += 1
        return np.tile(((words >> 9) + 0.5) / 2**23, (self.copies, 1)).reshape(like.shape)


def step(cell, w, x, states, kept, words, hold, given):
    """The new states and the taps. `kept` is the mask of recurrent dropout, or `None`."""
    size, arguments = len(x), [each.copy() for each in (x, *states, *given.values())]
    if kept is not None:
        masked = [x, states[0] * kept, *states[1:], *given.values()]
        arguments = [np.concatenate(pair).view(Twice) for pair in zip(arguments, masked, strict=True)]
    helpers = Helpers(words, hold, len(arguments[0]) // size)
    token = hooks.current.set(helpers)
    try:
        count = 1 + len(states)
        new = cell.step(w, *arguments[:count], **dict(zip(given, arguments[count:], strict=True)))
    finally:
        hooks.current.reset(token)
    new = new if isinstance(new, tuple | list) else [new]
    taps = {name: np.asarray(value)[:size] for name, value in helpers.taps.items()}
    return [np.asarray(value, float)[:size] for value in new], taps
