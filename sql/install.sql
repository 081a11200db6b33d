-- Installs knn_pg, or replaces all its code and repairs its grants. One statement: all of it happens, or nothing.
DO $install$
DECLARE
    _path text := current_setting('search_path');
    _checking text := current_setting('check_function_bodies');
    _lock_timeout text := current_setting('lock_timeout');
    _attempts integer := 60;
    _format integer;
    _initial_format integer;
    _function oid;
    _repairing boolean := true;  -- An upgrade leaves it to an administrator who may use the schemas.
BEGIN
PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
PERFORM pg_advisory_xact_lock(hashtext('knn_pg install'));
IF current_setting('server_version_num')::integer < 140000 THEN
    RAISE EXCEPTION 'This server is older than PostgreSQL 14' USING HINT = 'Upgrade it.';
ELSIF NOT EXISTS (
    SELECT FROM pg_extension
    WHERE extname = 'vector' AND string_to_array(substring(extversion FROM '^\d+\.\d+'), '.')::integer[] >= '{0, 8}'
) THEN
    RAISE EXCEPTION 'This database lacks pgvector 0.8 or later'
    USING HINT = 'Have an administrator install it, and run CREATE EXTENSION vector or ALTER EXTENSION vector UPDATE.';
END IF;
-- Others queue behind a wait for a lock, so wait briefly and often.
PERFORM set_config('lock_timeout', '25ms', true), set_config('check_function_bodies', 'off', true);

FOR _attempt IN 1 .. _attempts LOOP
BEGIN
_format := NULL;
IF EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
           WHERE nspname = 'knn' AND proname = 'format_version') THEN
    _format := knn.format_version();
END IF;
_initial_format := _format;

-- include migrations/*/1_set_aside.sql

IF _format > 3 THEN
    RAISE EXCEPTION 'The knn schema has format %, and this knn_pg knows only up to 3', _format
    USING HINT = 'Upgrade the knn-pg package.';
ELSIF _format < 3 THEN
    RAISE EXCEPTION 'The knn schema has format %', _format USING HINT = 'Run knn-pg upgrade.';
END IF;
PERFORM set_config('search_path', format('pg_catalog, %s, pg_temp', extnamespace::regnamespace), true)
FROM pg_extension WHERE extname = 'vector';

IF _format IS NULL THEN
-- include schema/[12]_*.sql
END IF;
IF to_regtype('knn._vector') IS NULL THEN
-- include schema/3_vector_types.sql
END IF;

-- include functions/*.sql

-- include model/*.sql

PERFORM knn._open_schemas(_repairing);
PERFORM knn._reinstall(id) FROM knn._recipes ORDER BY name;

-- include migrations/*/2_carry_over.sql

EXIT;
EXCEPTION WHEN lock_not_available THEN
    IF _attempt = _attempts THEN
        RAISE EXCEPTION 'Another transaction keeps a model or its table busy'
        USING ERRCODE = '55P03', HINT = 'Nothing was changed. Try again when it ends.';
    END IF;
    PERFORM pg_sleep(least(0.02 * _attempt, 0.5));
END;
END LOOP;

PERFORM set_config('lock_timeout', _lock_timeout, true), set_config('search_path', _path, true),
    set_config('check_function_bodies', _checking, true);
END $install$;

-- include migrations/*/3_clear_away.sql
