"""What knn_pg keeps in the database: installing it, and building, reading and dropping models."""
