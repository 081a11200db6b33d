"""One question at a time, answered in SQL."""
