"""The in-memory tree, and its compiled kernels."""
