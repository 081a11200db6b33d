"""Whole-table jobs: a question for every row, and the answers written into a table."""
