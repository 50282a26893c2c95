"""What is timed. Each imports its framework when it runs, and is skipped where that is missing."""
