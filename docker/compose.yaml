# Postgres with pgvector and the knn schema, reachable from this machine only:
#
#   POSTGRES_PASSWORD=... docker compose -f docker/compose.yaml up --detach --wait
#   export KNN_PG_DSN=postgresql://postgres@127.0.0.1:5432/postgres PGPASSWORD=...
name: knn-pg

services:
  postgres:
    image: pgvector/pgvector:pg18
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password and set POSTGRES_PASSWORD to it}
    ports:
      - "127.0.0.1:${POSTGRES_PORT:-5432}:5432"
    volumes:
      - data:/var/lib/postgresql
      - ../sql:/knn-sql:ro
      - ./install-schema.sh:/docker-entrypoint-initdb.d/install-schema.sh:ro
    # Parallel queries and index builds outgrow Docker's 64 MB.
    shm_size: 1gb
    healthcheck:
      # Over TCP, which opens only once the schema is installed.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=postgres"]
      interval: 2s
      retries: 30

volumes:
  data:
