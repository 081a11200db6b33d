"""Many questions at once, answered in SQL or in this process."""
