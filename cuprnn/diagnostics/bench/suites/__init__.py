"""A file for each suite. `suite` says what one is, and the `registry` gives it its flag."""
