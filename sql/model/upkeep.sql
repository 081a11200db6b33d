-- Upkeep, in slices of time: merge the log into the index, and reconcile the index with a table that is in doubt.

CREATE OR REPLACE FUNCTION knn._template_upkeep() RETURNS text IMMUTABLE RETURN $template$
-- Works until the deadline, and beyond it until it has merged `quota` entries, but never near a timeout.
-- Four rows that it reconciles count as one entry, so the work stays proportional to `quota` on a table of any size.
-- `done`: nothing is left that more time would mend.
CREATE OR REPLACE FUNCTION {m}_upkeep(deadline timestamptz, quota bigint, OUT merged bigint, OUT done boolean)
LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET row_security = off
{by_index} AS $body$
#variable_conflict use_variable
DECLARE
    state {m}_state;
    source oid := to_regclass({source_name});
    stamp knn._stamp;
    latest timestamptz := knn._time_limit();
    in_commit boolean := pg_trigger_depth() > 0;  -- The steps of planting are too long for a writer.
    started timestamptz;
    batch record;
    entries integer := CASE WHEN {sifted_dims} > 64 THEN 16 ELSE 256 END;
    compared integer := 4 * entries;
BEGIN
    merged := 0;
    done := NOT {has_index} OR NOT EXISTS (SELECT FROM {m}_state) OR knn._is_subscribed('{id}');
    IF done THEN  -- The index is not this server's to change, so the log serves nobody.
        DELETE FROM {m}_log WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {m}_log LIMIT 1000 + quota FOR UPDATE SKIP LOCKED));
        RETURN;
    END IF;
    SELECT * INTO state FROM {m}_state FOR UPDATE SKIP LOCKED;
    -- A refresh may have finished since this function was called.
    IF NOT FOUND OR (SELECT fit.id FROM {m}_fit fit) IS DISTINCT FROM {fit_id}::uuid THEN
        RETURN;
    END IF;
    stamp := knn._stamp_of(source, {names}, '{id}');
    -- Rows written between this snapshot and the triggers that it has just made are neither logged nor seen.
    IF current_setting('transaction_isolation') NOT LIKE 'read%committed'
       AND EXISTS (SELECT FROM pg_trigger t WHERE t.oid = stamp.home AND age(t.xmin) BETWEEN -1e8 AND 0) THEN
        RETURN;
    END IF;
    IF stamp.members <> state.seen OR state.lost <> (SELECT last_value FROM {m}_lost) OR state.failure IS NOT NULL
       OR knn._is_exposed('{id}', source) THEN
        state := {m}_doubt(state, stamp, false);
    END IF;
    state.key_index := knn._key_index(source, {key_names});
    IF state.failure IS NULL THEN  -- The table's privileges can change at any time.
        PERFORM knn._revoke_leaking_grants('{id}', source, {names});
    END IF;

    LOOP
        started := clock_timestamp();
        EXIT WHEN started > latest OR started > deadline AND merged >= quota;
        WITH gone AS (
            DELETE FROM {m}_log log WHERE log.ctid = ANY (ARRAY(
                -- Each part of the pending entries has a limit of its own, or every step would sort all of them.
                SELECT entry.ctid FROM (
                    (SELECT log.ctid, log.* FROM {m}_log log WHERE log.xid = ANY (state.open)
                     ORDER BY log.xid, log.id LIMIT entries)
                    UNION ALL
                    (SELECT log.ctid, log.* FROM {m}_log log WHERE (log.xid, log.id) > (state.last_xid, state.last_id)
                     ORDER BY log.xid, log.id LIMIT entries)
                ) entry ORDER BY entry.xid, entry.id LIMIT entries))
            RETURNING log.xid, log.id, log.key)
        SELECT array_agg(gone.key) AS keys, count(*) AS taken, pg_current_snapshot() AS snapshot,
               max(ARRAY[gone.xid::text::bigint, gone.id]) AS last
        INTO batch FROM gone;
        IF batch.taken > 0 THEN
            merged := merged + batch.taken;
            SELECT * INTO state.last_xid, state.last_id, state.open FROM knn._log_cursor(CASE
                WHEN batch.taken = entries THEN batch.last
                ELSE greatest(batch.last, ARRAY[state.last_xid::text::bigint, state.last_id]) END, batch.snapshot);
            IF (array_position(batch.keys, NULL) IS NOT NULL OR state.failure IS NOT NULL)
               AND (state.checked <> '{}' OR state.reached IS NOT NULL OR NOT state.untidy) THEN
                state := {m}_doubt(state, stamp, true);
            END IF;
        END IF;
        BEGIN
            IF state.failure IS NOT NULL THEN  -- The entries are dropped, or the log would grow without end.
                done := batch.taken < entries;
                entries := 8192;
            ELSIF batch.taken > 0 THEN
                state.row_count := state.row_count + {m}_place(array_remove(batch.keys, NULL));
                IF state.classes IS NOT NULL THEN
                    state.classes := {m}_update_classes(
                        (SELECT (fit.space).sized FROM {m}_fit fit), state.classes, array_remove(batch.keys, NULL));
                END IF;
                state.merge_number := state.merge_number + 1;
                state.merge_id := gen_random_uuid();
                INSERT INTO {m}_history VALUES (state.merge_number, state.merge_id, array_remove(batch.keys, NULL));
                DELETE FROM {m}_history history WHERE history.number = state.merge_number - 500;
                done := batch.taken < entries AND NOT state.untidy AND state.checked @> stamp.members
                    AND NOT EXISTS (SELECT FROM {m}_cells_{side} c WHERE c.capacity >= knn._to_fill());
                entries := least(knn._next_size(batch.taken, entries, started,
                    CASE WHEN merged < quota THEN latest ELSE least(deadline, latest) END), 8192);
            ELSIF in_commit AND EXISTS (SELECT FROM {m}_cells_{side} c WHERE c.capacity >= knn._to_fill()) THEN
                done := true;
            ELSIF {m}_plant(knn._of_sample()) THEN
                NULL;
            ELSIF NOT state.untidy AND state.checked @> stamp.members THEN
                done := NOT {m}_plant(knn._to_fill());
            ELSIF (CASE WHEN in_commit THEN true ELSE NOT {m}_sow() END) THEN
                state := {m}_reconcile(state, compared);
                quota := quota - compared / 4;
                compared := greatest(knn._next_size(compared, compared, started, least(deadline, latest)),
                    least(knn._next_size(compared, compared, started, latest), 4 * (quota - merged)));
            END IF;
            -- A scan cannot stop at the deadline, so a writer scans only a small table.
            IF {has_class_map} AND done AND state.failure IS NULL AND knn._needs_class_scan(state.classes)
               AND (NOT in_commit OR state.row_count <= 50000)
               AND clock_timestamp() + state.row_count * interval '2 microseconds' < latest THEN
                state.classes := {m}_scan_classes((SELECT (fit.space).sized FROM {m}_fit fit));
            END IF;
        EXCEPTION WHEN data_exception OR integrity_constraint_violation OR syntax_error_or_access_rule_violation THEN
            state := {m}_doubt(state, stamp, true);
            IF SQLSTATE = '22P02' AND state.row_count > 0 THEN
                -- A stored key is no longer a value of its type, as when an enum's label was renamed.
                DELETE FROM {m}_rows_{side} WHERE true;
                state.row_count := 0;
                state.classes := NULL;
            ELSE
                state.failure := coalesce(state.failure, format('indexing its rows failed with SQLSTATE %s', SQLSTATE));
            END IF;
        END;
        EXIT WHEN done;
    END LOOP;

    UPDATE {m}_state old
    SET (secret, row_count, merge_number, merge_id, last_xid, last_id, open, seen, checked, lost, home, places,
         key_index, untidy, reached, failure, classes)
      = (gen_random_uuid(), state.row_count, state.merge_number, state.merge_id, state.last_xid, state.last_id,
         state.open, state.seen, state.checked, state.lost, state.home, state.places,
         state.key_index, state.untidy, state.reached, state.failure, state.classes)
    WHERE old IS DISTINCT FROM state;
    IF done AND NOT in_commit AND pg_sequence_last_value('{m}_backlog') > 0 THEN
        PERFORM setval('{m}_backlog', 0);
    END IF;
END $body$;
$template$;
