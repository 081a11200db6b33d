#!/bin/sh
# Installs pgvector and the knn schema, all or nothing. The image runs this once, on an empty volume.
set -e
export LC_ALL=C # Name order, whatever the image's locale.
cd "${KNN_SQL:-/knn-sql}"

while IFS= read -r line; do
    case $line in
    "-- include migrations/"*) ;;
    "-- include "*) cat ${line#-- include } ;;
    *) printf '%s\n' "$line" ;;
    esac
done <install.sql | PGCLIENTENCODING=UTF8 psql --no-psqlrc --quiet --single-transaction --set ON_ERROR_STOP=1 \
    --username "$POSTGRES_USER" --dbname "$POSTGRES_DB" --command 'CREATE EXTENSION vector' --file -
