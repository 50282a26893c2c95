"""The time loops: `persistent`, `tiled` for large steps, and `staged` for whatever those cannot run."""
