-- Making a model's store, loading its code and attaching it to its table.

-- Autovacuum yields only to a wait as long as deadlock_timeout. No reader or writer queues behind one for its own kind
-- of lock, so that is waited for, on the stores and these tables, and given back at once.
CREATE OR REPLACE FUNCTION knn._outwait_vacuum(tables oid[], deadline timestamptz) RETURNS void
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    patience interval := current_setting('deadlock_timeout')::interval + '0.5 s';
    busy regclass;
BEGIN
    FOR busy IN
        SELECT c.oid FROM pg_locks l JOIN pg_stat_activity a USING (pid) JOIN pg_class c ON c.oid = l.relation
        WHERE a.usesysid IS NULL AND a.datname = current_database() AND l.mode = 'ShareUpdateExclusiveLock'
          AND c.relkind = 'r' AND (c.oid = ANY (tables) OR c.relnamespace = to_regnamespace('knn_store'))
    LOOP
        EXIT WHEN clock_timestamp() + patience > deadline;
        BEGIN
            PERFORM set_config('lock_timeout', ceil(date_part('epoch', patience)) || 's', true);
            EXECUTE format('LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', busy);
            RAISE lock_not_available;
        EXCEPTION WHEN lock_not_available OR insufficient_privilege OR undefined_table THEN
            NULL;
        END;
    END LOOP;
END $$;

-- Others queue behind a wait for a lock, so wait briefly and often. Without `what`, giving up is no error.
-- `tables` are those of the app that the statement locks.
CREATE OR REPLACE FUNCTION knn._briefly(statement text, seconds float8, what text, tables oid[] DEFAULT NULL)
RETURNS boolean
LANGUAGE plpgsql VOLATILE SET lock_timeout = '25ms' AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + seconds * interval '1 s';
    pause float8 := 0.01;
BEGIN
    LOOP
        BEGIN
            EXECUTE statement;
            RETURN true;
        EXCEPTION WHEN lock_not_available THEN
            EXIT WHEN clock_timestamp() > deadline;
        END;
        PERFORM pg_sleep(pause);
        PERFORM knn._outwait_vacuum(tables, deadline) WHERE pause > 0.3;
        pause := least(2 * pause, 0.5);
    END LOOP;
    RETURN what IS NOT NULL AND knn._fail('55P03',
        format('Another transaction has kept %s busy for %s seconds', what, seconds), 'Try again when it ends.');
END $$;

CREATE OR REPLACE FUNCTION knn._is_subscribed(id text) RETURNS boolean STABLE
RETURN EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = knn._part(id, 'state'));

-- What the subscribers of this database must do about a new store, if it is published.
CREATE OR REPLACE FUNCTION knn._advice_to_subscribers(id text) RETURNS text STABLE
RETURN (
    SELECT format('Publication %s also publishes the tables of this model, and a subscriber halts until it has them. '
        || 'On each, run knn-pg install, apply the output of pg_dump --schema-only --no-owner '
        || '--table ''knn_store.%s_*'' '
        || 'from this server (errors about its views do no harm), and then ALTER SUBSCRIPTION ... REFRESH PUBLICATION.',
        string_agg(quote_ident(pubname), ', '), id)
    FROM pg_publication_tables WHERE schemaname = 'knn_store' AND tablename = id || '_state' HAVING count(*) > 0);

-- A model with an index is a migration by the table's owner. One without needs only SELECT, and its creator may not
-- know that the database is replicated. The rollback keeps the new store's rows from reaching a subscriber.
CREATE OR REPLACE FUNCTION knn._check_subscribers(id text, model text) RETURNS boolean STABLE
RETURN knn._advice_to_subscribers(id) IS NULL OR current_setting('knn.publish_store', true) IS NOT DISTINCT FROM 'on'
    OR NOT EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database() AND plugin = 'pgoutput')
    OR knn._fail('22023',
        format('Model "%s" would halt logical subscribers, which lack the tables that it adds to a publication', model),
        'Publish only your own schemas or tables. Or SET knn.publish_store = on, create the model, and follow the '
        || 'steps in its warning on each subscriber.');

CREATE OR REPLACE FUNCTION knn._check_source(recipe jsonb) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text := recipe ->> 'table';
    source oid := knn._source(recipe);
BEGIN
    IF source IS NULL THEN
        PERFORM knn._fail('42P01',
            format('Model "%s" cannot be refreshed: there is no table %s', recipe ->> 'name', name),
            'Create it again, or drop it.');
    ELSIF (SELECT relpersistence FROM pg_class WHERE oid = source) = 't' THEN
        PERFORM knn._fail('22023', format('%s is temporary, and a model would outlast it', name),
            'Use an ordinary or unlogged table.');
    ELSIF NOT knn._has_index(recipe) THEN
        NULL;
    ELSIF NOT knn._can_be_watched(source) THEN
        PERFORM knn._fail('22023', format('%s can change without firing a trigger, as views and unlogged, '
            || 'foreign and inherited tables do', name),
            'Use an ordinary or partitioned table, or do without an index.');
    ELSIF NOT pg_has_role(knn._owner(source), 'USAGE') THEN
        PERFORM knn._fail('42501', format('A model puts triggers on %s, which takes its owner''s rights', name),
            format('Create it as %s, or without an index: index=False, or --no-index.', knn._owner(source)::regrole));
    ELSIF row_security_active(source) THEN
        PERFORM knn._fail('42501', format('Row-level security hides rows of %s from this role', name),
            'Build the model as a role with BYPASSRLS.');
    END IF;
    RETURN source;
END $$;

-- VACUUM shortens a file under an ACCESS EXCLUSIVE lock, which a replica replays against its readers.
CREATE OR REPLACE FUNCTION knn._disable_vacuum_truncation(relation regclass) RETURNS void
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    EXECUTE format('ALTER TABLE %s SET (vacuum_truncate = false, toast.vacuum_truncate = false)', relation);
END $$;

CREATE OR REPLACE FUNCTION knn._index_rows(id text, side text) RETURNS void
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    IF knn._part(id, format('rows_%s_key', side)) IS NULL THEN
        EXECUTE format('CREATE INDEX %s_rows_%s_cell ON knn_store.%1$s_rows_%2$s (cell);
            ALTER TABLE knn_store.%1$s_rows_%2$s ADD CONSTRAINT %1$s_rows_%2$s_key PRIMARY KEY (key, hash)', id, side);
    END IF;
END $$;

-- An index that keeps the key unique at every moment. Each search under a policy asks, so the plan is kept.
CREATE OR REPLACE FUNCTION knn._key_index(source oid, key text[]) RETURNS oid
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT min(indexrelid) FROM pg_index
        WHERE indrelid = source AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL
          AND indnkeyatts = (
              SELECT count(*) FROM generate_series(0, indnkeyatts - 1) nth
              WHERE (SELECT attname = ANY (key) AND (attcollation = indcollation[nth]
                            -- Else the index may tell apart what the column calls equal.
                            OR (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation))
                     FROM pg_attribute WHERE attrelid = source AND attnum = indkey[nth])));
END $$;

-- Replaces a model's functions unless they are current. Returns whether it did.
CREATE OR REPLACE FUNCTION knn._load_code(id text, recipe jsonb, layout jsonb, owner oid) RETURNS boolean
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp SET check_function_bodies = off AS $$
DECLARE
    code text := knn._code_of(id, recipe, layout);
    search text := format('knn_store.%s_search(knn._request)', id);
    note text := format('Searches %s; call it through knn.neighbors. Edition %s', recipe ->> 'table',
        hashtextextended(code, 0));
    stale boolean := obj_description(to_regprocedure(search), 'pg_proc') IS DISTINCT FROM note;
BEGIN
    IF stale THEN
        EXECUTE code || format('COMMENT ON FUNCTION %s IS %L', search, note);
    END IF;
    PERFORM knn._apply_store_privileges(id, recipe, owner);
    RETURN stale;
END $$;

-- After knn_pg's own code was replaced: every function and view of a model.
CREATE OR REPLACE FUNCTION knn._reinstall(id text) RETURNS void
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    owner oid := knn._store_owner(id);
    recipe jsonb := (SELECT r.recipe FROM knn._recipes r WHERE r.id = _reinstall.id);
    layout jsonb;
    lacks_create boolean := NOT has_schema_privilege(owner, 'knn_store', 'CREATE');
BEGIN
    IF owner IS NULL THEN
        RETURN;
    ELSIF NOT pg_has_role(owner, 'USAGE') THEN
        PERFORM knn._fail('42501', format('Model "%s" belongs to role %s', recipe ->> 'name', owner::regrole),
            'Run this as a role that is a member of every model''s owner, or as a superuser.');
    END IF;
    -- No refresh may come between reading the layout and writing code for it.
    EXECUTE format('SELECT FROM knn_store.%s_state FOR UPDATE', id);
    SELECT r.recipe, r.layout INTO recipe, layout FROM knn._recipes r WHERE r.id = _reinstall.id;
    EXECUTE knn._code_of(id, recipe, layout) || knn._render(knn._template_gate(), id, recipe, layout);
    IF lacks_create THEN  -- Only a superuser can transfer a new function to a role without it.
        EXECUTE format('GRANT CREATE ON SCHEMA knn_store TO %s', owner::regrole);
    END IF;
    PERFORM knn._load_code(id, recipe, layout, owner);
    IF lacks_create THEN
        EXECUTE format('REVOKE CREATE ON SCHEMA knn_store FROM %s', owner::regrole);
    END IF;
END $$;

-- An empty store that is not attached to its table yet.
CREATE OR REPLACE FUNCTION knn._new_store(recipe jsonb, owner oid) RETURNS text
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp SET check_function_bodies = off AS $$
DECLARE
    id text := 'm' || left(replace(gen_random_uuid()::text, '-', ''), 12);
BEGIN
    EXECUTE knn._render(knn._template_tables() || knn._template_policies() || knn._template_gate()
        || knn._template_triggers() || knn._template_scheduling() || knn._template_upkeep()
        || knn._template_reconcile() || knn._template_bell(), id, recipe,
        knn._layout_of(knn._source(recipe), NULL, 'b', NULL, NULL, NULL));
    PERFORM knn._secure(id, knn._has_row_security(knn._source(recipe)));
    PERFORM knn._apply_store_privileges(id, recipe, owner);
    RETURN id;
END $$;

-- Writers are locked out from here until the transaction ends.
CREATE OR REPLACE FUNCTION knn._attach(id text, source regclass, seconds float8) RETURNS void
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM knn._briefly(format(
        'CREATE OR REPLACE TRIGGER %3$I AFTER INSERT OR UPDATE ON %1$s
             FOR EACH ROW WHEN (current_setting(''knn.unseen_%2$s'', true) <> '''')
                 EXECUTE FUNCTION knn_store.%2$s_record();
         CREATE OR REPLACE TRIGGER %4$I BEFORE INSERT OR UPDATE OR DELETE ON %1$s
             FOR EACH ROW EXECUTE FUNCTION knn_store.%2$s_record();
         ALTER TABLE %1$s ENABLE ALWAYS TRIGGER %3$I, ENABLE ALWAYS TRIGGER %4$I',
        source, id, (knn._triggers(id))[1], (knn._triggers(id))[2]),
        seconds, source::text, ARRAY(SELECT knn._family(source)));
END $$;

-- Whether a model's store can serve this recipe too: the same columns of the same table, for the right owner.
CREATE OR REPLACE FUNCTION knn._can_keep(old knn._catalog, recipe jsonb) RETURNS boolean STABLE
RETURN coalesce(old.layout IS NOT NULL AND old.recipe -> 'table' = recipe -> 'table'
    AND knn._names(old.recipe) = knn._names(recipe)
    AND knn._sql_key(old.recipe -> 'key') = knn._sql_key(recipe -> 'key')
    AND knn._has_index(old.recipe) = knn._has_index(recipe)
    -- An HNSW index stays with its store, since dropping it would lock the store's table.
    AND (old.recipe ->> 'search_recall' IS NULL
         OR recipe ->> 'search_recall' IS NOT NULL AND old.recipe -> 'metric' = recipe -> 'metric')
    AND knn._is_attached(recipe, old.id) AND pg_relation_size(knn._part(old.id, 'state')) > 0
    AND pg_get_userbyid(knn._owner(knn._source(recipe)))
        IN (old.layout ->> 'table_owner', pg_get_userbyid(knn._store_owner(old.id)))
    AND (NOT knn._has_index(recipe)
         OR knn._store_owner(old.id) = knn._rightful_owner(knn._source(recipe), knn._store_owner(old.id))), false);

-- The store to build this recipe in, with its log running: that of the model which has its name, or a new one.
CREATE OR REPLACE FUNCTION knn._store_for(recipe jsonb, seconds float8) RETURNS text
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    old knn._catalog := (SELECT c FROM knn._catalog c WHERE name = _store_for.recipe ->> 'name' LIMIT 1);
    source oid;
    owner oid;
    id text := old.id;
BEGIN
    PERFORM knn._check_manager(old.id, old.name) WHERE old.id IS NOT NULL;
    source := knn._check_source(recipe);
    owner := CASE WHEN knn._has_index(recipe) THEN knn._rightful_owner(source, knn._store_owner(old.id))
                  WHEN NOT knn._has_index(old.recipe) THEN knn._store_owner(old.id) END;
    IF knn._is_subscribed(old.id) THEN
        PERFORM knn._fail('55000', format('Model "%s" is a subscription''s copy', old.name),
            'Change it on the publisher.');
    ELSIF NOT knn._has_index(recipe) THEN
        PERFORM knn._check_creator();
    ELSIF NOT has_schema_privilege(knn._owner(source), 'knn_store', 'CREATE') THEN
        PERFORM knn._order('grant', 'm000000000000', recipe);
    END IF;
    PERFORM knn._open_schemas(false) FROM pg_namespace
    WHERE nspname = 'knn' AND nspacl IS NULL AND pg_has_role(nspowner, 'USAGE');
    IF NOT knn._can_keep(old, recipe) THEN
        id := knn._new_store(recipe, coalesce(owner, quote_ident(current_user)::regrole));
        IF knn._has_index(recipe) THEN
            PERFORM knn._attach(id, source, seconds);
        ELSE
            PERFORM knn._check_subscribers(id, recipe ->> 'name');
        END IF;
        RETURN id;
    END IF;
    PERFORM knn._claim(id, old.name);
    EXECUTE format('UPDATE knn_store.%s_state SET revoked_roles = DEFAULT WHERE revoked_roles <> ''{}''', id);
    PERFORM knn._briefly(format('SELECT knn._secure(%L, %L)', id, knn._has_row_security(source)), seconds,
        recipe ->> 'table');
    PERFORM knn._rewatch(id, seconds, true);
    RETURN id;
END $$;

-- Brings a claimed model's code and triggers into order.
-- A trigger that was disabled on purpose stays so, unless `insisting`.
CREATE OR REPLACE FUNCTION knn._rewatch(store text, seconds float8, insisting boolean) RETURNS void
LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    model knn._recipes := (SELECT r FROM knn._recipes r WHERE id = store);
    source oid := knn._source(model.recipe);
    triggers name[] := knn._triggers(store);
    needed boolean;
BEGIN
    PERFORM knn._changed(NULL) WHERE model.id IS NULL;
    -- A generated column may be made from other columns now. Writers that run the old code must finish first.
    needed := knn._load_code(model.id, model.recipe, model.layout, knn._store_owner(model.id))
        AND knn._generated_from(source, knn._names(model.recipe)) <> '0';
    needed := needed OR EXISTS (
        SELECT FROM knn._family(source) member JOIN pg_class ON oid = member AND (oid = source OR relispartition)
        WHERE 2 > (SELECT count(*) FROM pg_trigger
            WHERE tgrelid = member AND tgname = ANY (triggers) AND tgenabled = 'A'));
    IF needed AND knn._has_index(model.recipe) AND (insisting OR NOT EXISTS (
        SELECT FROM knn._family(source) member JOIN pg_trigger ON tgrelid = member
        WHERE tgname = ANY (triggers) AND tgenabled = 'D')) THEN
        PERFORM knn._attach(model.id, source, seconds);
    END IF;
END $$;

-- Waits until this transaction alone may change the store's index.
CREATE OR REPLACE FUNCTION knn._claim(id text, model text) RETURNS void
LANGUAGE plpgsql VOLATILE SET lock_timeout = '30s' AS $$
BEGIN
    EXECUTE format('SELECT FROM knn_store.%s_state FOR UPDATE', id);
EXCEPTION
    WHEN undefined_table THEN
        PERFORM knn._changed(model);
    WHEN lock_not_available THEN
        PERFORM knn._fail('55P03', format('Another transaction has been working on model "%s" for 30 seconds', model),
            format('Try again when it ends. It runs in process %s.', (
                SELECT string_agg(pid::text, ' or ') FROM pg_locks
                WHERE relation = knn._part(id, 'state') AND mode = 'RowShareLock' AND pid <> pg_backend_pid())));
END $$;

-- A model's recipe, under the names that its table and columns have now.
CREATE OR REPLACE FUNCTION knn._renamed(model knn._catalog) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    recipe jsonb := model.recipe;
    source oid := coalesce(knn._source(recipe), (
        SELECT tgrelid FROM pg_trigger WHERE tgname = ANY (knn._triggers(model.id)) AND tgparentid = 0
          AND knn._has_trigger(tgrelid, model.id)
          AND pg_has_role(knn._store_owner(model.id), knn._owner(tgrelid), 'USAGE')
        ORDER BY oid LIMIT 1));
    places jsonb;
    used record;
BEGIN
    IF source IS NULL OR model.layout IS NULL OR pg_has_role(knn._store_owner(model.id), 'USAGE') IS NOT TRUE THEN
        RETURN recipe;
    END IF;
    SELECT recipe || jsonb_build_object('table',
        format('"%s"."%s"', replace(nspname, '"', '""'), replace(relname, '"', '""')))
    INTO recipe FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = source;
    EXECUTE format('SELECT places FROM knn_store.%s_state
                    JOIN pg_trigger t ON t.oid = home AND tgrelid = $1 AND tgname = ANY ($2)',
        model.id) INTO places USING source, knn._triggers(model.id);
    -- A column from outside the model that has taken the old name is a replacement, and then the name counts.
    FOR used IN
        SELECT u.path, c.name
        FROM knn._uses(recipe) u JOIN knn._columns(source) c ON c.place = (places -> (u.spec ->> 'name'))::smallint
        WHERE NOT EXISTS (SELECT FROM knn._columns(source) other WHERE other.name = u.spec ->> 'name'
                          AND other.place NOT IN (SELECT value::smallint FROM jsonb_each(places)))
    LOOP
        recipe := jsonb_set(recipe, used.path || 'name'::text, to_jsonb(used.name));
    END LOOP;
    RETURN recipe;
END $$;
