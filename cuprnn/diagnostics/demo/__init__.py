"""`cuprnn demo`: a character model, trained with nothing but the public API and array code."""
