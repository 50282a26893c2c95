"""`checkpoint=`: a call in pieces of time. The tape has a piece's first states, and backward runs it again.

A piece is an ordinary call of the whole stack, so this serves every back end and every cell.

    spacing      where the pieces start, and the size of the tape
    executable   what a prepared call runs
    runs         the memory that the pieces take in turn, and their streams
    sweeps       the order of the pieces, and the states between them
    calls        what is run on one piece
    arguments    the caller's buffers, and a piece's share of them
    truncation   `truncate=` as masks
"""
