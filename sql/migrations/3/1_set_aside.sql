-- From format 2, before the code is replaced: alters the tables and types in place.
IF _format = 2 THEN
    DECLARE
        model record;
        relation regclass;
    BEGIN
        PERFORM knn._fail('42501', format('%s belongs to role %s', name, owner::regrole),
            'Run this as a role that is a member of the owners of schema knn and of every model, or as a superuser.')
        FROM (SELECT 'The knn schema', nspowner FROM pg_namespace WHERE nspname = 'knn'
              UNION ALL SELECT format('Model "%s"', name), knn._store_owner(id) FROM knn._recipes) owned (name, owner)
        WHERE NOT pg_has_role(owner, 'USAGE');

        ALTER TABLE knn._recipes SET (vacuum_truncate = false, toast.vacuum_truncate = false);
        ALTER TYPE knn._point ADD ATTRIBUTE exact_moment numeric;
        -- If pgvector was dropped, it took every fit with it, and no store is kept.
        FOR model IN
            SELECT id FROM knn._recipes
            WHERE knn._store_owner(id) IS NOT NULL AND to_regtype('knn._vector') IS NOT NULL ORDER BY name
        LOOP
            -- A search locks this view first. Taking it first too keeps new searches from starving the upgrade.
            EXECUTE format('
                ALTER VIEW IF EXISTS knn_store.%1$s_gate SET (security_barrier);
                ALTER TABLE knn_store.%1$s_fit ADD is_private boolean NOT NULL DEFAULT false;
                ALTER TABLE knn_store.%1$s_state ADD revoked_roles text[] NOT NULL DEFAULT ''{}'', ADD classes jsonb;
                CREATE SEQUENCE knn_store.%1$s_backlog MINVALUE 0', model.id);
            FOR relation IN SELECT name FROM knn._objects(model.id) WHERE kind = 'TABLE' LOOP
                EXECUTE format('ALTER TABLE %s SET (vacuum_truncate = false, toast.vacuum_truncate = false)', relation);
            END LOOP;
        END LOOP;

        -- Their successors have a default argument, so a call would be ambiguous.
        DROP FUNCTION knn._finish(knn._catalog), knn._time_limit();
    END;
    _format := 3;
END IF;
