"""Giving classes their public address."""

import sys


def claim_classes(package: str) -> None:
    """Make the classes that `package` exports from private modules name it as their own.

    Pickles and tracebacks then show the public name, and pickles outlive a move between private modules.
    """
    exported = vars(sys.modules[package])
    for name in exported["__all__"]:
        value = exported.get(name)  # what is loaded on first use has a package of its own
        if isinstance(value, type) and "._" in value.__module__:
            value.__module__ = package
