"""The embedded server: a private PostgreSQL with pgvector, fetched and started on first use."""

from knn_pg._embedded.server import Server, Status

__all__ = ["Server", "Status"]
