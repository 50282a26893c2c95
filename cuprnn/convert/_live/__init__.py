"""Weights from and to the live objects of other frameworks, one module each."""
