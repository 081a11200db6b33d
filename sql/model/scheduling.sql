-- Decides which writers run maintenance, so that it gets done with nothing scheduled.
--
-- A maintenance batch locks the model's state row until its transaction ends. It therefore runs in a deferred trigger,
-- where the transaction cannot go idle with that lock. Its time budget keeps COMMIT short:
--
--   Writer                                  Maintenance
--   1 transaction in 191, or 30+ rows       One batch at COMMIT
--   A statement that commits by itself      Also merges its own rows, unless it deletes over 5,000: that would take
--                                           longer than the DELETE does
--   Over 5,000 rows in a transaction block  None: a batch would merge few of them
--
-- The sequence {m}_backlog tells later writers about entries that were left in the log. A sequence can be read without
-- a snapshot, so serializable writers do not conflict on it.
--
--   0  The last batch emptied the log.
--   1  Entries remain. Every writer runs a batch.
--   2  Consecutive writers logged more than they merged, and no other transaction ran maintenance in between. Bulk
--      writers then merge during their statements, or the log would grow without bound.

CREATE OR REPLACE FUNCTION knn._template_scheduling() RETURNS text IMMUTABLE RETURN $template$
-- Called by the row trigger, for about `row_count` logged rows. `current_keys` are those of the row that is about to be
-- written, or NULL if it could not be logged. Returns the approximate number of rows that this transaction has logged.
CREATE OR REPLACE FUNCTION {m}_schedule_maintenance(row_count integer, is_exposed boolean, current_keys {stored_type}[])
RETURNS bigint LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    logged_rows bigint := knn._get_counter('logged_rows', '{id}') + row_count;
    backlog bigint := pg_sequence_last_value('{m}_backlog');
BEGIN
    IF row_count > 0 THEN
        PERFORM set_config('knn.logged_rows_{id}', logged_rows::text, true),
            set_config('knn.logged_at_{id}', knn._get_statement_id(), true);
    END IF;
    -- The reads of a batch would make serializable writers conflict.
    IF is_exposed IS NOT TRUE AND current_setting('transaction_isolation') = 'serializable' THEN
        RETURN logged_rows;
    ELSIF NOT knn._is_maintenance_requested('{id}') THEN
        IF is_exposed OR backlog > 0 OR logged_rows >= knn._bulk_write_rows()
           OR pg_current_xact_id()::text::bigint % 191 = 0
           OR (SELECT checked <> seen AND failure IS NULL FROM {m}_state) THEN
            INSERT INTO {m}_bell DEFAULT VALUES;
            DELETE FROM {m}_bell WHERE true;
            PERFORM set_config('knn.maintenance_requested_{id}', 'on', true);
        END IF;
    ELSIF backlog = 2 AND current_keys IS NOT NULL THEN
        PERFORM {m}_merge_in_statement(logged_rows, current_keys);
    END IF;
    RETURN logged_rows;
END $body$;

-- Merges at doubling intervals, up to 4,096 rows, and leaves nine tenths of any timeout to the statement.
CREATE OR REPLACE FUNCTION {m}_merge_in_statement(logged_rows bigint, current_keys {stored_type}[]) RETURNS void
LANGUAGE plpgsql VOLATILE SET lock_timeout = '1ms' AS $body$
DECLARE
    merged_rows bigint := knn._get_counter('merged_rows', '{id}');
BEGIN
    IF logged_rows - merged_rows < least(greatest(merged_rows, knn._bulk_write_rows()), 4096)
       OR clock_timestamp() > knn._time_limit(0.1) THEN
        RETURN;
    END IF;
    -- Outside the block below, so that a merge that fails is not retried before the next interval.
    PERFORM set_config('knn.merged_rows_{id}', logged_rows::text, true);
    -- Inside a BEFORE trigger that fires after ours, the outer statement has logged a row that it has not written yet.
    IF pg_trigger_depth() > 1 AND EXISTS (
        SELECT FROM knn._family(to_regclass({source_name})) member JOIN pg_trigger ON tgrelid = member
        WHERE tgname > 'zzzz_knn_n' AND tgtype & 3 = 3) THEN
        RETURN;
    END IF;
    BEGIN
        -- Three entries for each new one, which also drains the backlog.
        PERFORM {m}_upkeep(clock_timestamp(), 3 * (logged_rows - merged_rows));
        -- The merge may have consumed the current row's entries before that row is written.
        INSERT INTO {m}_log (id, key)
        SELECT nextval('{m}_logged'), key FROM unnest(current_keys) key WHERE key IS NOT NULL;
    EXCEPTION WHEN OTHERS THEN
        NULL;
    END;
END $body$;

CREATE OR REPLACE FUNCTION {m}_run_commit_maintenance() RETURNS void
LANGUAGE plpgsql VOLATILE
{by_index} AS $body$
DECLARE
    logged_rows bigint := knn._get_counter('logged_rows', '{id}');
    is_bulk_write boolean := logged_rows >= knn._bulk_write_rows();
    exceeds_batch boolean := logged_rows > 5000;
    has_merged boolean := knn._get_counter('merged_rows', '{id}') > 0;
    source oid := to_regclass({source_name});
    -- 50 ms for all models of the table together. Each has two triggers.
    deadline timestamptz := clock_timestamp() + interval '1 ms' * (
        SELECT greatest(100 / greatest(count(*), 2), 8) FROM pg_trigger
        WHERE tgrelid = source AND starts_with(tgname, 'zzzz_knn_'));
    merged bigint := 0;
    done boolean := false;
    backlog bigint;
BEGIN
    IF is_bulk_write AND current_setting('knn.logged_at_{id}') = knn._get_statement_id()
       AND (exceeds_batch AND current_setting('knn.bulk_delete_{id}', true) = 'on') IS NOT TRUE THEN
        SELECT * INTO merged, done FROM {m}_upkeep(deadline, 2 * logged_rows + 64);
    ELSIF has_merged OR NOT exceeds_batch THEN
        SELECT * INTO merged, done FROM {m}_upkeep(deadline, 0);
    END IF;
    backlog := coalesce(pg_sequence_last_value('{m}_backlog'), 0);
    PERFORM setval('{m}_backlog', new_backlog) FROM (SELECT CASE
        WHEN has_merged AND (exceeds_batch OR NOT done) THEN backlog
        WHEN done THEN 0
        WHEN is_bulk_write AND merged < logged_rows THEN least(backlog + 1, 2)
        WHEN merged > 0 THEN 1
        ELSE least(backlog, 1) END) next (new_backlog)
    WHERE new_backlog <> backlog;
END $body$;

-- The deferred trigger. If it fails, the keys stay in the log, where searches find them.
CREATE OR REPLACE FUNCTION {m}_answer_bell() RETURNS trigger
LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms' AS $body$
DECLARE
    callers text;
BEGIN
    GET DIAGNOSTICS callers = PG_CONTEXT;
    -- SET CONSTRAINTS can make this fire early. With row_security off, a restore is running.
    IF TG_TABLE_SCHEMA <> 'knn_store' OR pg_trigger_depth() > 1 OR current_setting('row_security') = 'off'
       OR left(current_query(), 500) ~* 'set\s+constraints' OR split_part(callers, E'\n', 2) !~ '^$|COMMIT' THEN
        RETURN NULL;
    END IF;
    PERFORM knn._secure('{id}', true) WHERE knn._is_exposed('{id}', to_regclass({source_name}));
    IF current_setting('transaction_isolation') <> 'serializable' THEN
        PERFORM {m}_run_commit_maintenance();
    END IF;
    RETURN NULL;
EXCEPTION WHEN OTHERS THEN
    RETURN NULL;
END $body$;

-- A restore refreshes materialized views last, and so checks the restored table with nobody asking.
CREATE OR REPLACE FUNCTION {m}_after_restore() RETURNS boolean
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $body$
BEGIN
    UPDATE {m}_state SET home = NULL
    WHERE (SELECT bool_and(oid <> home) FROM pg_trigger WHERE tgname = ANY (knn._triggers('{id}')));
    -- A model without an index identifies its table by OID, which the restore has changed.
    UPDATE {m}_state SET home = to_regclass({source_name})
    WHERE NOT {has_index} AND EXISTS (SELECT FROM knn._recipes WHERE id = '{id}' AND knn._is_attached(recipe, id));
    UPDATE {m}_state SET seen = '{}', checked = '{}' WHERE seen <> '{}';
    RETURN CASE WHEN FOUND OR EXISTS (SELECT FROM knn._recipes WHERE id = '{id}')
        THEN ({m}_upkeep('infinity', 0)).done END;
EXCEPTION WHEN OTHERS THEN
    RETURN false;
END $body$;
$template$;
