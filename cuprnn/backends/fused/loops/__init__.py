"""The two time loops: `persistent`, and `staged` for whatever that cannot run."""
