"""The operator, and the checks in front of it. Every front end reaches a back end through `operator`."""
