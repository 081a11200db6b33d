-- Keeping models well from SQL alone: maintain, refresh and drop.

-- When this fraction of the session's statement_timeout or transaction_timeout has elapsed.
CREATE OR REPLACE FUNCTION knn._time_limit(fraction float8 DEFAULT 0.5) RETURNS timestamptz STABLE
RETURN least('infinity',
    statement_timestamp() + nullif(current_setting('statement_timeout')::interval, '0') * fraction,
    transaction_timestamp() + nullif(current_setting('transaction_timeout', true)::interval, '0') * fraction);

CREATE OR REPLACE FUNCTION knn._deadline(seconds float8) RETURNS timestamptz
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    IF (seconds >= 0 AND seconds <> 'NaN') IS NOT TRUE THEN
        PERFORM knn._fail('22023', format('seconds is %s', coalesce(seconds::text, 'NULL')), 'Give 0 or more.');
    END IF;
    RETURN least(clock_timestamp() + least(seconds, 1e9) * interval '1 s', knn._time_limit());
END $$;

-- How many rows the next step can take and still end in time, going by the last one.
CREATE OR REPLACE FUNCTION knn._next_size(taken bigint, size integer, started timestamptz, deadline timestamptz)
RETURNS integer VOLATILE
RETURN CASE WHEN taken < size THEN size ELSE greatest(4, least(2 ^ 24, size * least(16,
    0.7 * (date_part('epoch', deadline) - date_part('epoch', clock_timestamp()))
        / (date_part('epoch', clock_timestamp() - started) + 1e-6)))) END;

-- Where readers of a log start, once its entries up to `last` were taken under this snapshot.
CREATE OR REPLACE FUNCTION knn._log_cursor(
    last bigint[], snapshot pg_snapshot, OUT last_xid xid8, OUT last_id bigint, OUT open xid8[])
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    last_xid := last[1]::text;
    last_id := last[2];
    IF last_xid > pg_snapshot_xmax(snapshot)
       OR last_xid = pg_snapshot_xmax(snapshot) AND last_xid <> pg_current_xact_id() THEN
        last_xid := pg_snapshot_xmax(snapshot);  -- The snapshot says nothing of the transactions beyond.
        last_id := 0;
    END IF;
    open := ARRAY(SELECT xid FROM (SELECT pg_snapshot_xip(snapshot) UNION SELECT pg_current_xact_id()) running (xid)
                  WHERE xid < last_xid);
END $$;

CREATE OR REPLACE FUNCTION knn._upkeep(id text, deadline timestamptz, OUT merged bigint, OUT done boolean)
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    EXECUTE format('SELECT * FROM knn_store.%s_upkeep($1, 0::bigint)', id) INTO merged, done USING deadline;
END $$;

CREATE OR REPLACE FUNCTION knn._is_maintenance_requested(id text) RETURNS boolean STABLE
RETURN current_setting('knn.maintenance_requested_' || id, true) IS NOT DISTINCT FROM 'on';

-- A transaction-local counter of one model.
CREATE OR REPLACE FUNCTION knn._get_counter(name text, id text) RETURNS bigint STABLE
RETURN coalesce(nullif(current_setting('knn.' || name || '_' || id, true), '')::bigint, 0);

-- The trigger counts rows 15 at a time, so this is the smallest count that a single-row write cannot reach.
CREATE OR REPLACE FUNCTION knn._bulk_write_rows() RETURNS integer IMMUTABLE RETURN 30;

CREATE OR REPLACE FUNCTION knn._discard(action text, id text, model text, seconds float8, what text) RETURNS boolean
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    -- A table cannot be dropped while its bell waits for this transaction's commit.
    IF knn._is_maintenance_requested(id) THEN
        EXECUTE format('SET CONSTRAINTS knn_store.%s_rung IMMEDIATE', id);
    END IF;
    RETURN knn._briefly(format('SELECT knn._order(%L, %L, %L)', action, id, jsonb_build_object('name', model)),
        seconds, what, ARRAY(SELECT tgrelid FROM pg_catalog.pg_trigger WHERE tgname = ANY (knn._triggers(id))));
END $$;

-- Drops the caller's stores that serve no model: those of killed builds, and those that were replaced.
-- Returns whether none is left, apart from builds that are under way.
CREATE OR REPLACE FUNCTION knn._sweep(seconds float8) RETURNS boolean
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    store text;
    done boolean := true;
BEGIN
    FOR store IN
        SELECT id FROM knn._stores() s
        WHERE id NOT IN (SELECT id FROM knn._catalog) AND pg_has_role(knn._manager(id), 'USAGE')
          AND NOT knn._is_subscribed(id)
          AND NOT EXISTS (SELECT FROM pg_locks WHERE relation = knn._part(id, 'state') AND mode = 'RowShareLock'
                          AND pid <> pg_backend_pid())
    LOOP
        BEGIN
            -- Under any isolation level, this fails if the store has been published meanwhile.
            done := knn._discard('sweep', store, store, seconds, NULL) AND done;
        EXCEPTION WHEN SQLSTATE 'KN001' OR unique_violation OR serialization_failure THEN
            NULL;
        END;
    END LOOP;
    RETURN done;
END $$;

-- What follows once a model's index is complete: its graph is built, and the side that it replaced is cleared.
-- Returns false if `deadline` or another transaction's lock stopped it.
CREATE OR REPLACE FUNCTION knn._finish(model knn._catalog, deadline timestamptz DEFAULT knn._time_limit())
RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    spare text := knn._get_spare_side(model.layout);
    due record;
BEGIN
    EXECUTE format('
        SELECT f.graph IS NULL AND jsonb_array_length(f.sketching -> ''graph'') > 0 AND checked = seen
            AND seen <> ''{}'' AS graph,
               EXISTS (SELECT FROM knn_store.%1$s_cells_%2$s) AS spare
        FROM knn_store.%1$s_fit f, knn_store.%1$s_state s WHERE f.id = $1', model.id, spare)
    INTO due USING (model.layout ->> 'fit_id')::uuid;
    IF (due.graph OR due.spare) AND NOT knn._is_subscribed(model.id) THEN
        EXECUTE format('SELECT FROM knn_store.%s_state FOR UPDATE NOWAIT', model.id);
        IF model.layout IS DISTINCT FROM (SELECT layout FROM knn._recipes WHERE id = model.id) THEN
            RETURN true;
        ELSIF due.graph THEN
            PERFORM knn._build_graph(model.id, model.recipe, model.layout);
            EXECUTE format('UPDATE knn_store.%s_fit SET graph = sketching -> ''graph'' WHERE one', model.id);
        END IF;
        RETURN knn._clear_side(model.id, spare, deadline);
    END IF;
    RETURN true;
EXCEPTION
    WHEN lock_not_available THEN  -- Autovacuum, for one, blocks CREATE INDEX.
        RETURN false;
    WHEN undefined_table THEN  -- The model was dropped.
        RETURN true;
END $$;

-- Whether the model's table, or one of the columns that it reads, was dropped rather than renamed.
CREATE OR REPLACE FUNCTION knn._is_source_dropped(model knn._catalog) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source oid := knn._source(model.recipe);
    state record;
BEGIN
    -- A restore populates the materialized view last. Until then, the table may just be waiting for its triggers.
    IF model.layout IS NULL OR pg_has_role(knn._store_owner(model.id), 'USAGE') IS NOT TRUE
       OR knn._is_subscribed(model.id)
       OR NOT EXISTS (SELECT FROM pg_class WHERE oid = knn._part(model.id, 'restored') AND relispopulated) THEN
        RETURN false;
    END IF;
    EXECUTE format('SELECT home, seen, places FROM knn_store.%s_state', model.id) INTO state;
    IF NOT knn._has_index(model.recipe) THEN
        RETURN source IS NULL AND NOT EXISTS (SELECT FROM pg_class WHERE oid = state.home);
    ELSIF EXISTS (SELECT FROM pg_trigger
                  WHERE tgname = ANY (knn._triggers(model.id)) AND knn._has_trigger(tgrelid, model.id)) THEN
        RETURN EXISTS (
            SELECT FROM pg_trigger t JOIN pg_attribute ON attrelid = tgrelid
            WHERE t.oid = state.home AND tgname = ANY (knn._triggers(model.id)) AND attisdropped
              AND attnum IN (SELECT (state.places -> name)::smallint FROM unnest(knn._names(model.recipe)) name));
    END IF;
    -- If only its triggers were dropped, the table is still the one that was last seen.
    RETURN NOT EXISTS (SELECT FROM unnest(state.seen) member WHERE starts_with(member, source || ' '));
END $$;

-- Deletes what a store holds of its table's rows, and keeps the recipe. Returns false if `deadline` came first.
CREATE OR REPLACE FUNCTION knn._purge_store(model knn._catalog, deadline timestamptz) RETURNS boolean
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT FROM knn_store.%s_state FOR UPDATE NOWAIT', model.id);
    -- A pinned fit came from an export. A model without an index keeps its means, as its view may be recreated.
    IF NOT knn._is_pinned(model.recipe) AND (knn._has_index(model.recipe) OR knn._fit_reveals_rows(model.recipe)) THEN
        EXECUTE format('
            UPDATE knn_store.%s_fit
            SET (scaling, sketching, basis, space, effects, sketcher, graph)
              = (NULL, NULL, NULL, NULL, NULL, NULL, NULL)
            WHERE scaling IS NOT NULL', model.id);
    END IF;
    EXECUTE format('
        UPDATE knn_store.%s_state SET classes = NULL WHERE classes IS NOT NULL;
        UPDATE knn_store.%1$s_fit SET class_weights = NULL WHERE balanced AND class_weights IS NOT NULL AND NOT $1;
        UPDATE knn_store.%1$s_state SET (row_count, checked, reached) = (DEFAULT, DEFAULT, DEFAULT)
        WHERE row_count > 0 OR checked <> ''{}'' OR reached IS NOT NULL;
        DELETE FROM knn_store.%1$s_log WHERE true;
        DELETE FROM knn_store.%1$s_history WHERE keys <> ''{}''', model.id) USING knn._is_pinned(model.recipe);
    RETURN knn._clear_side(model.id, 'a', deadline) AND knn._clear_side(model.id, 'b', deadline);
END $$;

-- Starts a model's index afresh from a fit, for upkeep to fill.
CREATE OR REPLACE FUNCTION knn._rebuild(old knn._catalog, recipe jsonb, fit knn._fit, seconds float8) RETURNS void
LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    id text := knn._store_for(recipe, seconds);
    advice text := knn._advice_to_subscribers(id);
BEGIN
    PERFORM knn._publish(id, recipe, knn._set_fit(id, recipe, (knn._start_index(id, recipe, false)).side, fit), old.id);
    IF id IS DISTINCT FROM old.id AND advice IS NOT NULL THEN
        RAISE WARNING '%', advice;
    END IF;
END $$;

-- The deadline, or a near one if this transaction has locked writers out: they wait until its caller commits.
CREATE OR REPLACE FUNCTION knn._sparing_writers(deadline timestamptz) RETURNS timestamptz VOLATILE
RETURN least(deadline, (
    SELECT clock_timestamp() + interval '250 ms' FROM pg_locks JOIN pg_class c ON c.oid = relation
    WHERE pid = pg_backend_pid() AND mode IN ('ShareRowExclusiveLock', 'AccessExclusiveLock') AND relkind IN ('r', 'p')
      AND relname !~ '^m[0-9a-f]{12}_(rows|cells)_' LIMIT 1));

-- Lets go of the table afterwards. Whoever still held it while waiting to attach could deadlock with a migration.
CREATE OR REPLACE FUNCTION knn._refit_and_release(recipe jsonb, fit knn._fit) RETURNS knn._fit
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    fit := knn._refit(recipe, fit);
    RAISE SQLSTATE 'KN002';
EXCEPTION WHEN SQLSTATE 'KN002' THEN
    RETURN fit;
END $$;

-- All that a model needs beyond upkeep, as far as the caller can give it and no choice is involved.
CREATE OR REPLACE FUNCTION knn._mend(model knn._catalog) RETURNS void
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source oid := knn._source(model.recipe);
    owner oid := knn._store_owner(model.id);
    recipe jsonb := knn._retyped(model.recipe);
    fit knn._fit;
    stale boolean;
BEGIN
    IF NOT knn._is_attached(model.recipe, model.id) THEN
        RETURN;
    ELSIF knn._is_subscribed(model.id) THEN  -- The recipe arrives by replication, and its code does not.
        PERFORM knn._load_code(model.id, model.recipe, model.layout, owner) WHERE model.layout IS NOT NULL;
        RETURN;
    ELSIF model.layout IS NOT NULL AND pg_has_role(owner, 'USAGE') THEN
        PERFORM knn._secure(model.id, knn._has_row_security(source));
    END IF;
    IF knn._renamed(model) <> model.recipe OR knn._misfit(model.recipe, true) IS NOT NULL
       OR row_security_active(source) AND knn._has_index(recipe) THEN
        RETURN;
    END IF;
    fit := knn._fit_of(model);
    IF fit.scaling IS NOT NULL AND NOT knn._has_index(recipe) THEN  -- Until then each search checks its columns anew.
        EXECUTE format('SELECT checked <> $1 FROM knn_store.%s_state', model.id)
        INTO stale USING (knn._stamp_of(source, knn._names(recipe), NULL)).members;
    END IF;
    IF fit.scaling IS NULL THEN
        PERFORM knn._check_source(recipe);
        fit := knn._refit_and_release(recipe, fit);
        PERFORM knn._rebuild(model, recipe, fit, 0.5) WHERE fit.scaling IS NOT NULL OR NOT knn._can_keep(model, recipe);
    ELSIF stale OR NOT knn._can_keep(model, recipe) OR knn._misfit(model.recipe, false) IS NOT NULL
          OR pg_relation_size(knn._part(model.id, 'cells_' || (model.layout ->> 'side'))) = 0 THEN
        PERFORM knn._rebuild(model, recipe, fit, 0.5);
    ELSE
        EXECUTE format('SELECT FROM knn_store.%s_state FOR UPDATE NOWAIT', model.id);
        PERFORM knn._rewatch(model.id, 0.5, false);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION knn.maintain(seconds float8 DEFAULT 10) RETURNS boolean
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp SET lock_timeout = '25ms' AS $$
DECLARE
    deadline timestamptz := knn._deadline(seconds);
    model knn._catalog;
    waiting text[] := ARRAY(SELECT name FROM knn._catalog
        WHERE pg_has_role(knn._manager(id), 'USAGE') ORDER BY random());
    done boolean := true;
BEGIN
    PERFORM knn._open_schemas(false) FROM pg_namespace
    WHERE nspname = 'knn' AND nspacl IS NULL AND pg_has_role(nspowner, 'USAGE');
    FOR i IN 1 .. cardinality(waiting) LOOP
        IF i > 1 AND clock_timestamp() > deadline THEN
            RETURN false;
        END IF;
        BEGIN
            model := knn._model(waiting[i]);
            IF knn._is_source_dropped(model) THEN
                done := knn._purge_store(model, deadline) AND done;
                CONTINUE;
            END IF;
            PERFORM knn._mend(model);
            deadline := knn._sparing_writers(deadline);
            model := knn._model(waiting[i]);
            IF model.layout IS NOT NULL AND pg_has_role(knn._store_owner(model.id), 'USAGE') THEN
                IF (knn._upkeep(model.id, greatest(deadline, clock_timestamp() + interval '1 ms'))).done THEN
                    done := knn._finish(model, deadline) AND done;
                ELSE
                    done := false;
                END IF;
            END IF;
        EXCEPTION
            WHEN lock_not_available OR transaction_rollback OR SQLSTATE 'KN001' THEN
                done := false;
            WHEN read_only_sql_transaction THEN
                RAISE;
            WHEN OTHERS THEN  -- One model's trouble is no reason to neglect the others. knn.status shows it.
                RAISE WARNING 'Model "%" cannot be maintained: %', waiting[i], SQLERRM;
        END;
    END LOOP;
    RETURN knn._sweep(0) AND done;
END $$;
COMMENT ON FUNCTION knn.maintain IS 'Do what the caller''s models need, for about this long. True once nothing is left';

CREATE OR REPLACE FUNCTION knn.refresh(model text) RETURNS text
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    old knn._catalog := knn._model(model);
    recipe jsonb;
    misfit text;
    fit knn._fit;
    kept text;
    done boolean;
BEGIN
    PERFORM knn._check_manager(old.id, model);
    PERFORM knn._claim(old.id, model) WHERE old.layout IS NOT NULL AND pg_has_role(knn._store_owner(old.id), 'USAGE');
    old := knn._model(model);
    recipe := knn._renamed(old);
    PERFORM knn._check_source(recipe);
    misfit := knn._misfit(recipe, true);
    IF misfit IS NOT NULL THEN
        PERFORM knn._fail('42703', format('Model "%s" cannot be refreshed: %s', model, misfit),
            'Create it again, or drop it.');
    END IF;
    recipe := knn._retyped(recipe);
    fit := knn._refit_and_release(recipe, knn._fit_of(old));
    PERFORM knn._rebuild(old, recipe, fit, 30);
    done := (knn._upkeep((knn._model(model)).id, knn._sparing_writers('infinity'))).done;
    PERFORM knn._finish(knn._model(model)) WHERE done;
    PERFORM knn._sweep(0);
    kept := concat_ws(', ',
        CASE WHEN (recipe -> 'learned')::boolean AND NOT knn._is_pinned(recipe) THEN 'its learned feature weights' END,
        CASE WHEN knn._has_shapes(recipe) AND NOT knn._is_pinned(recipe) THEN 'its learned shapes' END,
        CASE WHEN fit.basis IS NOT NULL THEN 'its principal components' END,
        CASE WHEN jsonb_array_length(fit.sketching -> 'graph') > 0 THEN 'its measured recall' END);
    IF kept <> '' THEN
        kept := format(' It kept %s, which only Python can fit: knn-pg refresh.', kept);
        RAISE NOTICE 'Model "%" is refreshed.%', model, kept;
    END IF;
    RETURN CASE WHEN fit.scaling IS NULL THEN 'The table has no rows to fit on yet.'
                WHEN knn._is_pinned(recipe) THEN 'Refreshed. Its fit is pinned, and stays as it was exported.'
                ELSE 'Refreshed.' END || kept
        || CASE WHEN done THEN '' ELSE ' Searches read the table until knn.maintain has finished the index.' END;
END $$;
COMMENT ON FUNCTION knn.refresh IS 'Fit a model''s scaling again and rebuild its index. Says what it kept';

CREATE OR REPLACE FUNCTION knn.share_fit(model text) RETURNS void
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    entry knn._catalog := knn._model(model);
    recipe jsonb;
BEGIN
    PERFORM knn._check_manager(entry.id, model), knn._store_of(model);
    PERFORM knn._fail('42501', format('The fit of model "%s" belongs to role %s', model, owner::regrole),
        'Do this as that role.')
    FROM knn._store_owner(entry.id) owner WHERE NOT pg_has_role(owner, 'USAGE');
    PERFORM knn._fail('55000', format('Model "%s" is a subscription''s copy', model), 'Change it on the publisher.')
    WHERE knn._is_subscribed(entry.id);
    PERFORM knn._claim(entry.id, model);
    entry := knn._model(model);  -- A refresh may have held the lock.
    recipe := entry.recipe || '{"shared_fit": true}';
    EXECUTE format('UPDATE knn_store.%s_fit SET (recipe_id, is_private) = ($1, false) WHERE one', entry.id)
    USING knn._recipe_id(recipe);
    PERFORM knn._load_code(entry.id, recipe, entry.layout, knn._store_owner(entry.id));
    PERFORM knn._publish(entry.id, recipe, entry.layout, entry.id);
END $$;
COMMENT ON FUNCTION knn.share_fit
IS 'Let roles under row-level security use a model whose fit can reveal the rows that are hidden from them';

CREATE OR REPLACE FUNCTION knn.drop(model text) RETURNS void
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    old knn._catalog := knn._model(model);
    store text;
BEGIN
    PERFORM knn._check_manager(old.id, model);
    FOR store IN
        SELECT old.id UNION
        SELECT id FROM knn._stores() WHERE recipe ->> 'name' = model AND pg_has_role(knn._manager(id), 'USAGE')
    LOOP
        PERFORM knn._discard('drop', store, model, 30, old.recipe ->> 'table');
    END LOOP;
    PERFORM knn._sweep(0.1);
END $$;
COMMENT ON FUNCTION knn.drop IS 'Remove a model. Its table stays as it is';

CREATE OR REPLACE FUNCTION knn.fold(model text) RETURNS bigint
LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    id text := knn._store_of(model);
BEGIN
    PERFORM knn._check_manager(id, model), knn._claim(id, model);
    RETURN (knn._upkeep(id, 'infinity')).merged;
END $$;
COMMENT ON FUNCTION knn.fold IS 'Merge one model''s logged changes into its index now, and count them';
