"""Arrays only: rows, scaling, encoding, sketches and votes."""
