"""Errors that are of cuprnn's usual class, and of the one that `torch.nn` raises for the same mistake."""


class ShapeError(ValueError, RuntimeError):
    """A tensor has the wrong shape."""


class KindError(TypeError, ValueError, RuntimeError):
    """An argument has the wrong type, dtype or device."""
