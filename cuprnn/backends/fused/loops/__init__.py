"""The time loops: `persistent`, which the tiled one shares, and what it tells its layer."""
