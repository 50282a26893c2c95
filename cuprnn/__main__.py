"""`python -m cuprnn` is the `cuprnn` command."""

from cuprnn.cli import main

if __name__ == "__main__":
    main(prog_name="cuprnn")
