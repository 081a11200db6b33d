-- How each model is doing, for the caller. Nothing here changes anything.

-- Drift is how far a number's mean or deviation has moved, in fitted deviations.
CREATE OR REPLACE FUNCTION knn._count(recipe jsonb, scaling jsonb, OUT total bigint, OUT usable bigint,
    OUT voters bigint, OUT drift jsonb)
LANGUAGE plpgsql STABLE SET jit = off AS $$
DECLARE
    parts jsonb := knn._sql_row(recipe);
    names text[];
    drifts text;
    moved float8[];
BEGIN
    -- Adding 1 keeps the squares of tiny values from underflowing.
    SELECT array_agg(f.name), string_agg(format(
        'greatest(abs(avg(%s) FILTER (WHERE _u.usable) - 1), abs(stddev_pop(%1$s) FILTER (WHERE _u.usable) - %s))',
        format(CASE WHEN unit < 1e-40 THEN 'sign(%s - %s) * least(abs(%1$s - %2$s) * %3$s, 1e140) + 1'
            ELSE '(%s - %s) * %s + 1' END,
            format(CASE WHEN (f.scaling).logged THEN 'knn._log(%s)' ELSE '%s' END,
                format('nullif(%s, ''NaN'')', parts -> 'features' ->> f.nth - 1)),
            knn._sql_float(mean), knn._sql_float(1 / unit)),
        knn._sql_float(deviation / unit)), ', ')
    INTO names, drifts FROM knn._features(recipe) f, LATERAL (
        SELECT mean, deviation, CASE deviation WHEN 0 THEN 1 ELSE greatest(deviation, 1e-150) END
        FROM (SELECT (_count.scaling -> 'mean' -> f.nth - 1)::float8,
            (_count.scaling -> 'deviation' -> f.nth - 1)::float8)
             fitted (mean, deviation)
    ) fitted (mean, deviation, unit) WHERE f.kind = 'number' AND f.coordinate IS NULL AND _count.scaling IS NOT NULL;
    EXECUTE format('
        SELECT count(*), count(*) FILTER (WHERE _u.usable), count(*) FILTER (WHERE _u.usable AND %s),
               ARRAY[%s]::float8[]
        FROM %s, LATERAL (SELECT %s OFFSET 0) _u (usable) WHERE %s',
        parts ->> 'votes', drifts, parts ->> 'rows', parts ->> 'usable', parts ->> 'member')
    INTO total, usable, voters, moved;
    SELECT coalesce(jsonb_object_agg(name, by), '{}') INTO drift FROM unnest(names, moved) d (name, by)
    WHERE by IS NOT NULL;
END $$;

-- The grants on a model's store that leak its rows, or else those that were revoked for that reason.
CREATE OR REPLACE FUNCTION knn._describe_grant_problem(model knn._catalog) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source_name text := model.recipe ->> 'table';
    roles text := (SELECT string_agg(DISTINCT grantee, ', ')
                   FROM knn._find_leaking_grants(model.id, knn._source(model.recipe), knn._names(model.recipe)));
BEGIN
    IF roles IS NOT NULL THEN
        RETURN format('Grants to %s on knn_store.%s_* reveal more than SELECT on %s does. Run knn.maintain, which '
            || 'revokes them.', roles, model.id, source_name);
    END IF;
    EXECUTE format('SELECT array_to_string(nullif(revoked_roles, ''{}''), '', '') FROM knn_store.%s_state', model.id)
    INTO roles;
    RETURN CASE WHEN roles IS NOT NULL THEN format(
        'Grants to %s on knn_store.%s_* were revoked, because they revealed more than SELECT on %s does. A role that '
        || 'takes backups needs SELECT on both. Refresh the model to clear this message.',
        roles, model.id, source_name) END;
END $$;

-- No row if the caller may not use the model.
CREATE OR REPLACE FUNCTION knn._status(model knn._catalog)
RETURNS TABLE (
    search text, rows bigint, pending bigint, problem text, reason text, skipped bigint, without_target bigint,
    drift jsonb, measured_recall float8, bytes bigint, fitted_at timestamptz)
LANGUAGE plpgsql STABLE ROWS 1 SET extra_float_digits = 1 AS $$
DECLARE
    recipe jsonb := model.recipe;
    source oid := knn._source(recipe);
    maintain constant text := 'Run knn.maintain (knn-pg maintain) as the table''s owner, or refresh it.';
    emptied constant text := 'It was restored without its data. '
        || CASE WHEN knn._is_pinned(recipe) THEN 'Apply its export again.' ELSE maintain END;
    private_fit text := (SELECT denial.message || '. ' || denial.hint FROM knn._describe_private_fit(model.name) denial
                         WHERE knn._is_fit_private(recipe) AND knn._has_row_security(source));
    gate record;
    counts record;
    tier jsonb;
    hint text;
BEGIN
    IF model.layout IS NULL OR knn._store_owner(model.id) IS NULL THEN
        problem := emptied;
        RETURN NEXT;
        RETURN;
    END IF;
    BEGIN
        EXECUTE format('
            SELECT fitted_at, scaling, recipe_id, restricted, open_to_policies, row_count, failure, untidy, graph,
                   depth, sketching ? ''graph'' AS measured,
                   CASE WHEN array_position(all_pending, NULL) IS NULL THEN cardinality(all_pending) END AS pending
            FROM knn_store.%s_gate', model.id) INTO STRICT gate;
        counts := knn._count(knn._retyped(recipe), gate.scaling);
    EXCEPTION
        WHEN insufficient_privilege THEN
            IF private_fit IS NOT NULL
               AND knn._can_select(quote_ident(current_user)::regrole, source, knn._names(recipe)) THEN
                problem := private_fit;
                RETURN NEXT;
            END IF;
            RETURN;
        WHEN no_data_found THEN
            problem := emptied;
            RETURN NEXT;
            RETURN;
        WHEN OTHERS THEN
            GET STACKED DIAGNOSTICS hint = PG_EXCEPTION_HINT;
            problem := concat_ws('. ', SQLERRM, nullif(hint, ''));
            RETURN NEXT;
            RETURN;
    END;
    SELECT counts.usable, counts.total - counts.usable, counts.drift, gate.fitted_at,
           CASE WHEN recipe ->> 'task' IS NOT NULL THEN counts.usable - counts.voters END, gate.pending
    INTO rows, skipped, drift, fitted_at, without_target, pending;
    reason := CASE
        WHEN gate.scaling IS NULL AND knn._has_shapes(recipe) THEN 'Its fit was deleted when its source was dropped.'
        WHEN gate.scaling IS NULL THEN 'It has no scaling yet: its table had no rows to fit it on'
            || CASE WHEN recipe -> 'where' <> 'null' THEN ' that its where keeps.' ELSE '.' END
        WHEN NOT knn._has_index(recipe) THEN 'It has no index, so each search reads its source.'
        WHEN knn._is_subscribed(model.id) THEN 'Its index is a subscription''s copy of the publisher''s.'
        WHEN gate.open_to_policies THEN NULL
        WHEN gate.restricted AND NOT knn._is_leakproof(recipe -> 'key')
        THEN 'Under a policy each search reads the table, since no index can then find a key of this type.'
        WHEN gate.restricted AND knn._key_index(source, knn._key_names(recipe -> 'key')) IS NULL
        THEN 'Under a policy each search reads the table, since no unique index guards its key at every moment.'
        WHEN pending IS NULL THEN format('Each search reads the whole table, since %s.', coalesce(
            knn._unwatched(source, model.id), gate.failure,
                'it changed in a way that fires no trigger, or is not indexed yet'))
        WHEN pending > 50000 THEN format('Each search reads all of its table, since %s changes wait in the log.',
            pending) END;
    tier := jsonb_path_query_first(gate.graph, '$[*] ? (@.k >= $k)', jsonb_build_object('k', recipe -> 'k'));
    search := CASE WHEN reason IS NOT NULL THEN 'scan'
                   WHEN gate.depth >= (recipe ->> 'k')::integer THEN 'hnsw' ELSE 'cells' END;
    measured_recall := CASE WHEN search = 'hnsw' THEN (tier -> 'recall')::float8
                            WHEN recipe ->> 'search_recall' IS NOT NULL THEN 1 END;
    problem := CASE
        WHEN knn._is_subscribed(model.id) THEN CASE
            WHEN NOT EXISTS (SELECT FROM pg_proc
                WHERE proname = model.id || '_search' AND strpos(prosrc, gate.recipe_id::text) > 0)
            THEN 'It was replaced on the publisher. ' || maintain END
        WHEN knn._is_exposed(model.id, source)
        THEN 'Its table has row-level security, but pg_read_all_data and roles with a grant can still read its index. '
            || maintain
        WHEN private_fit IS NOT NULL THEN private_fit
        WHEN gate.scaling IS NULL THEN reason || ' Refresh it.'
        WHEN NOT knn._has_index(recipe) OR starts_with(reason, 'Under a policy') THEN NULL
        WHEN NOT knn._can_be_watched(source)
        THEN reason || ' An index needs a logged table whose only children are logged, local partitions. Change that '
            || 'and run knn.maintain, or create the model again with index=False and replace=True.'
        WHEN knn._unwatched(source, model.id) IS NOT NULL THEN reason || ' Refresh it, which enables them.'
        WHEN reason IS NOT NULL THEN reason || ' ' || maintain
        WHEN knn._store_owner(model.id) <> knn._owner(source) AND knn._reads_every_row(knn._owner(source), source)
        THEN format('Its table has a new owner, and its index still belongs to %s. %s',
            knn._store_owner(model.id)::regrole, maintain)
        WHEN pending > 5000 THEN format(
            'Each search reads %s changes that wait in the log, after bulk or serializable writes. %s',
            pending, 'Call knn.maintain or knn.fold to merge them now.')
        WHEN gate.row_count - pending > 1.25 * rows AND NOT knn._looks_outside(recipe)
        THEN 'Its index holds many rows that left with a partition or a TRUNCATE, and slow searches. ' || maintain
        WHEN search = 'hnsw' AND rows > 2 * (tier -> 'rows')::bigint
        THEN format('Its recall was measured on %s rows, and may be lower now. Refresh it: knn-pg refresh.',
            tier -> 'rows')
        WHEN (recipe ->> 'search_recall')::float8 < 1 AND rows >= 2000 AND NOT gate.measured
        THEN 'Its table has grown enough for a graph, which only Python can measure. Refresh it: knn-pg refresh.' END;
    problem := coalesce(problem, (
        SELECT 'Since its scaling was fitted, ' || string_agg(f.name, ', ') || ' drifted. Refresh it.'
        FROM knn._features(recipe) f
        WHERE (f.scaling).needs_rows AND (drift -> f.name)::float8 > 0.5 AND NOT gate.restricted
          AND NOT knn._is_pinned(recipe)));
    IF pg_has_role(knn._store_owner(model.id), 'USAGE') AND NOT gate.restricted THEN
        bytes := (SELECT sum(pg_total_relation_size(name::regclass)) FROM knn._objects(model.id) WHERE kind = 'TABLE');
        EXECUTE format('SELECT coalesce($1, (SELECT $2 FROM knn_store.%s_cells_%s WHERE capacity >= %s LIMIT 1))',
            model.id, model.layout ->> 'side', knn._to_fill())
        INTO problem USING problem, 'Its index is not finished, which slows searches. ' || maintain;
        problem := nullif(concat_ws(' ', problem, knn._describe_grant_problem(model)), '');
    END IF;
    RETURN NEXT;
END $$;

CREATE OR REPLACE VIEW knn.status AS SELECT c.name, s.* FROM knn._catalog c, knn._status(c) s;
COMMENT ON VIEW knn.status
IS 'Each model that the caller may use: whether their searches use its index, and any problem';
