-- From format 1, first step. Searches that are under way go on in the old code, so it is only moved out of the way.
IF _format = 1 THEN
    DECLARE
        owner regrole := (SELECT nspowner FROM pg_namespace WHERE nspname = 'knn');
        old record;
    BEGIN
        IF NOT pg_has_role(owner, 'USAGE') THEN
            RAISE EXCEPTION 'The knn schema belongs to role %', owner USING ERRCODE = '42501',
                HINT = 'Run this as a role that is a member of it and of every model''s owner, or as a superuser.';
        END IF;
        REVOKE CREATE ON SCHEMA knn_store FROM PUBLIC;
        -- Format 1 made nothing of this name, and format 2 would take it for a store.
        FOR old IN
            SELECT replace(type, 'composite ', '') AS type, identity
            FROM pg_class LEFT JOIN pg_index ON indexrelid = oid,
                 pg_identify_object('pg_class'::regclass, coalesce(indrelid, oid), 0)
            WHERE relnamespace = 'knn_store'::regnamespace AND relname ~ '^m[0-9a-f]{12}_bell$'
            ORDER BY relkind = 'S'
        LOOP
            EXECUTE format('DROP %s IF EXISTS %s CASCADE', old.type, old.identity);
        END LOOP;

        ALTER TYPE knn._space RENAME TO _space_1;
        ALTER TYPE knn._sketcher RENAME TO _sketcher_1;
        FOR old IN SELECT oid::regprocedure, proname FROM pg_proc WHERE pronamespace = 'knn'::regnamespace LOOP
            -- Marks it for the last step, unless it is replaced before.
            EXECUTE format('ALTER FUNCTION %s COST 111', old.oid);
            IF old.proname IN ('neighbors', 'similar', 'probabilities', 'classify', 'regress') THEN
                EXECUTE format('ALTER FUNCTION %s RENAME TO _%s_1', old.oid, old.proname);
            END IF;
        END LOOP;
        -- Their successors take or return more, and serve the old code too.
        ALTER FUNCTION knn._predicate RENAME TO _old_predicate;
        ALTER FUNCTION knn._estimate RENAME TO _old_estimate;
    END;
    _format := NULL;
END IF;
