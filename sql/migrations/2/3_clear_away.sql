-- From format 1, last step. The upgrade is whole without it, and it can be run again.
DO $clear$
DECLARE
    _path text := current_setting('search_path');
    earlier text[];
    statements text;
    old record;
BEGIN
IF pg_catalog.to_regclass('knn._headers') IS NULL OR pg_catalog.to_regclass('knn._recipes') IS NULL THEN
    RETURN;
END IF;
PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);

-- Snapshots from before the upgrade still need the old code. In the upgrade's own transaction, waiting is no use.
earlier := ARRAY(
    SELECT virtualxid FROM pg_stat_activity JOIN pg_locks USING (pid)
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND virtualxid = virtualtransaction
      AND age(backend_xmin) >= (SELECT age(xmin) FROM pg_type WHERE oid = 'knn._space_1'::regtype)
      AND pg_current_xact_id_if_assigned() IS NULL);
FOR i IN 1 .. 250 LOOP
    EXIT WHEN NOT EXISTS (SELECT FROM pg_locks WHERE virtualxid = ANY (earlier));
    PERFORM pg_sleep(0.02);
END LOOP;

PERFORM pg_advisory_xact_lock(hashtext('knn_pg install'));
IF EXISTS (SELECT FROM pg_class WHERE relnamespace = 'knn'::regnamespace AND relname = '_headers') THEN
    -- A function that users' views call stays, but only to pass its arguments on.
    FOR old IN
        SELECT oid, proname, proretset, substring(prosrc FROM 'THEN\n +([^\n]+)') AS call FROM pg_proc
        WHERE pronamespace = 'knn'::regnamespace AND proname LIKE '\_%\_1' ORDER BY prosqlbody IS NULL
    LOOP
        BEGIN
            EXECUTE format('DROP FUNCTION %s', old.oid::regprocedure);
        EXCEPTION WHEN dependent_objects_still_exist THEN
            CONTINUE WHEN old.call IS NULL;
            EXECUTE format('CREATE OR REPLACE FUNCTION knn.%I(%s) RETURNS %s LANGUAGE plpgsql STABLE %s AS %L',
                old.proname, pg_get_function_arguments(old.oid), pg_get_function_result(old.oid),
                CASE WHEN old.proretset THEN 'ROWS 10' END, format('BEGIN %s END', old.call));
        END;
    END LOOP;

    -- An old store is known by its column of the old type, and only what its owner owns goes with it.
    WITH store AS (
        SELECT left(relname, 13) AS id, relowner AS owner FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
        WHERE relnamespace = 'knn_store'::regnamespace AND relname ~ '^m[0-9a-f]{12}_fit$'
          AND atttypid = 'knn._space_1'::regtype AND left(relname, 13) NOT IN (SELECT id FROM knn._recipes)
    )
    -- Triggers go first, so that the app's table is locked before its writers' log.
    SELECT string_agg(format('DROP %s IF EXISTS %s CASCADE', kind, name), '; '
                      ORDER BY name NOT LIKE '%\_knn()', kind <> 'ROUTINE', kind <> 'TABLE')
    INTO statements FROM (
        SELECT replace(o.kind, 'FUNCTION', 'ROUTINE'), o.name FROM store, knn._objects(store.id) o
        WHERE o.owner = store.owner
        UNION
        SELECT 'ROUTINE', p.oid::regprocedure::text FROM store JOIN pg_proc p ON proowner = store.owner
        WHERE pronamespace = 'knn_store'::regnamespace AND starts_with(prosrc, format(E'\n-- model {"id": "%s"', id))
        UNION
        SELECT 'ROUTINE', oid::regprocedure::text FROM pg_proc
        WHERE pronamespace = 'knn'::regnamespace AND procost = 111 AND proname NOT LIKE '\_%\_1'
    ) doomed (kind, name);
    IF NOT knn._briefly(concat_ws('; ', statements, 'DROP VIEW knn._headers CASCADE',
                                  'DROP TYPE knn._space_1, knn._sketcher_1, knn._marks CASCADE'), 10, NULL) THEN
        RAISE EXCEPTION 'Every model is upgraded, but another transaction keeps the old triggers from being removed'
        USING ERRCODE = '55P03', HINT = 'They slow writes, so run knn-pg upgrade again when it ends.';
    END IF;
END IF;
PERFORM set_config('search_path', _path, true);
END $clear$;
