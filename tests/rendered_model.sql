-- The keys of rows that have changed since they were indexed. NULL means that a change could not be recorded.
CREATE SEQUENCE knn_store.m000000000000_logged;
CREATE TABLE knn_store.m000000000000_log (
    xid xid8 DEFAULT pg_current_xact_id(),
    id bigint,
    at timestamptz DEFAULT clock_timestamp(),  -- Tells entries apart where another server's ids repeat.
    key bigint,
    PRIMARY KEY (xid, id, at)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

-- Set at random by a write that could not even reach the log.
CREATE SEQUENCE knn_store.m000000000000_lost;

-- Whether writers left entries in the log. scheduling.sql explains its values.
CREATE SEQUENCE knn_store.m000000000000_backlog MINVALUE 0;

-- A writer rings it to have a slice of upkeep done when it commits. It never keeps a row.
CREATE UNLOGGED TABLE knn_store.m000000000000_bell ();

-- The latest merges, from which a client brings its cached rows up to date.
CREATE TABLE knn_store.m000000000000_history (number bigint PRIMARY KEY, id uuid NOT NULL, keys bigint[]);

-- One row, which changes at a refresh.
CREATE TABLE knn_store.m000000000000_fit (
    one boolean PRIMARY KEY DEFAULT true,
    id uuid,
    recipe_id bigint,       -- An older transaction may use an older fit, but only of the same recipe.
    at timestamptz,
    scaling jsonb,
    sketching jsonb,
    basis knn._vector[],
    class_weights jsonb,
    balanced boolean,       -- The class weights were counted, not given.
    space knn._space,
    effects knn._shapes,
    sketcher knn._sketcher,
    graph jsonb,            -- While the index has its graph: the shares of large groups, then the efforts to use.
    is_private boolean NOT NULL DEFAULT false  -- It holds row values, and is not shared across row-level security.
) WITH (toast_tuple_target = 8160);
ALTER TABLE knn_store.m000000000000_fit ALTER space SET STORAGE EXTERNAL, ALTER sketcher SET STORAGE EXTERNAL,
    ALTER basis SET STORAGE EXTERNAL, ALTER effects SET STORAGE EXTERNAL;
INSERT INTO knn_store.m000000000000_fit DEFAULT VALUES;

-- One row, which changes at each slice of upkeep. Only whoever holds its lock changes the index.
CREATE TABLE knn_store.m000000000000_state (
    one boolean PRIMARY KEY DEFAULT true,
    secret uuid NOT NULL DEFAULT gen_random_uuid(),
    policy_secret uuid,     -- For roles under row-level security. There is one only while no such role can read it.
    row_count bigint NOT NULL DEFAULT 0,
    merge_number bigint NOT NULL DEFAULT 0,
    merge_id uuid NOT NULL DEFAULT gen_random_uuid(),
    -- No entry is left in the log up to this one, but for those of transactions that were still open.
    last_xid xid8 NOT NULL DEFAULT '0',
    last_id bigint NOT NULL DEFAULT 0,
    open xid8[] NOT NULL DEFAULT '{}',
    -- The table as it was last seen, and those of its members whose rows the index and the log are known to cover.
    seen text[] NOT NULL DEFAULT '{}',
    checked text[] NOT NULL DEFAULT '{}',
    lost bigint NOT NULL DEFAULT 1,
    home oid,
    places jsonb,
    key_index oid,          -- An index that keeps the key unique at every moment.
    -- How far reconciling has come: first through the index, if `untidy`, then through one member after another.
    untidy boolean NOT NULL DEFAULT false,
    reached text,
    failure text,
    revoked_roles text[] NOT NULL DEFAULT '{}',  -- Roles that lost a grant on the store since the last refresh.
    classes jsonb           -- The class map of a calibrated model. See classes.sql.
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 200);
INSERT INTO knn_store.m000000000000_state DEFAULT VALUES;

-- The index has two sides. A refresh fills the spare one while searches read the other.
-- Cells are a tree whose root is 0, or one tree for each group.
-- Every row lies, level by level, in the cell with the nearest centre.
-- Centres and sketches are in one of the two last columns, as the fit decides.
CREATE TABLE knn_store.m000000000000_cells_a (
    id integer PRIMARY KEY,
    capacity integer NOT NULL,  -- How many rows a leaf takes before it is split; 0 for the cells above.
    parent bigint NOT NULL,
    radius float8 NOT NULL,
    vector knn._vector,
    halfvec knn._halfvec
) WITH (fillfactor = 80);
CREATE INDEX ON knn_store.m000000000000_cells_a (parent);
CREATE INDEX ON knn_store.m000000000000_cells_a (capacity) WHERE capacity >= 2147483646;  -- Those of a build that is under way.
CREATE TABLE knn_store.m000000000000_rows_a (
    cell integer NOT NULL,
    vector knn._vector,
    halfvec knn._halfvec,
    key bigint  NOT NULL,
    hash bigint NOT NULL        -- Of the values that the sketch was made from.
);
-- Stored plain, a vector is measured where it lies instead of being unpacked first.
ALTER TABLE knn_store.m000000000000_cells_a ALTER vector SET STORAGE PLAIN, ALTER halfvec SET STORAGE PLAIN;
ALTER TABLE knn_store.m000000000000_rows_a ALTER vector SET STORAGE PLAIN, ALTER halfvec SET STORAGE PLAIN;
CREATE TABLE knn_store.m000000000000_cells_b (LIKE knn_store.m000000000000_cells_a INCLUDING ALL) WITH (fillfactor = 80);
CREATE TABLE knn_store.m000000000000_rows_b (LIKE knn_store.m000000000000_rows_a INCLUDING ALL);
SELECT knn._index_rows('m000000000000', side) FROM unnest('{a, b}'::text[]) side;
SELECT knn._disable_vacuum_truncation(name::regclass) FROM knn._objects('m000000000000') WHERE kind = 'TABLE';

CREATE OR REPLACE VIEW knn_store.m000000000000_gate WITH (security_barrier) AS
-- Each fitted value depends on `admitted`, or a reader's condition could test it before the checks have run.
SELECT fit.id AS fit_id, fit.recipe_id, fit.at AS fitted_at,
       CASE WHEN admitted.restricted IS NOT NULL THEN fit.scaling END AS scaling,
       concat(fit.id, (admitted.stamp).types) AS version,
       coalesce(admitted.space, fit.space) AS space,
       CASE WHEN admitted.restricted IS NOT NULL THEN fit.effects END AS effects,
       admitted.restricted,
       -- A visible row must not share its key with a hidden one.
       CASE WHEN admitted.restricted AND access.trusted AND state.policy_secret IS NOT NULL AND true
            THEN knn._key_index(to_regclass('"public"."homes"'), '{id}'::text[]) IS NOT NULL
            ELSE false END AS open_to_policies,
       (admitted.stamp).members,
       CASE WHEN access.trusted THEN state.key_index END AS key_index,
       -- Weights that were counted are no business of a role that sees only some rows.
       CASE WHEN NOT admitted.restricted AND true OR NOT fit.balanced
            THEN fit.class_weights END AS class_weights,
       CASE WHEN NOT admitted.restricted THEN fit.sketching END AS sketching,
       CASE WHEN NOT admitted.restricted THEN fit.basis END AS basis,
       CASE WHEN NOT admitted.restricted THEN fit.graph END AS graph,
       (fit.graph -> -1 -> 'k')::integer AS depth,
       CASE WHEN NOT admitted.restricted THEN state.row_count END AS row_count,
       CASE WHEN NOT admitted.restricted THEN state.failure END AS failure,
       CASE WHEN NOT admitted.restricted THEN state.untidy END AS untidy,
       CASE WHEN access.indexed THEN knn._ticket(state.secret) END AS ticket,
       CASE WHEN access.indexed THEN state.merge_number END AS merge_number,
       CASE WHEN access.indexed THEN state.merge_id END AS merge_id,
       -- With more than these, reading the table is quicker.
       CASE WHEN access.indexed THEN ARRAY(SELECT entry.key FROM (
           SELECT log.ctid, log.* FROM knn_store.m000000000000_log log WHERE log.xid = ANY (state.open)
           UNION ALL
           SELECT log.ctid, log.* FROM knn_store.m000000000000_log log
           WHERE (log.xid, log.id) > (state.last_xid, state.last_id)
           ) entry LIMIT 50001) END AS pending,
       CASE WHEN access.indexed THEN ARRAY(SELECT entry.key FROM (
           SELECT log.ctid, log.* FROM knn_store.m000000000000_log log WHERE log.xid = ANY (state.open)
           UNION ALL
           SELECT log.ctid, log.* FROM knn_store.m000000000000_log log
           WHERE (log.xid, log.id) > (state.last_xid, state.last_id)
           ) entry) END AS all_pending,
       CASE WHEN access.indexed THEN (
           SELECT sha256(coalesce(string_agg(int8send(entry.id) || timestamptz_send(entry.at), ''), ''))
           FROM (
               SELECT log.ctid, log.* FROM knn_store.m000000000000_log log WHERE log.xid = ANY (state.open)
               UNION ALL
               SELECT log.ctid, log.* FROM knn_store.m000000000000_log log
               WHERE (log.xid, log.id) > (state.last_xid, state.last_id)
               ) entry) END AS digest,
       CASE WHEN access.indexed THEN state.classes END AS classes
FROM knn_store.m000000000000_fit fit, knn_store.m000000000000_state state, LATERAL (
    SELECT * FROM knn._admit('m000000000000', true, '"public"."homes"',
        '{id,area,rooms,town,price}'::text[],
        state.checked, state.home, state.places, fit.scaling, fit.is_private)
) admitted, LATERAL (
    SELECT trusted, trusted AND NOT admitted.restricted
    FROM (SELECT true AND admitted.trusted AND state.lost = (SELECT last_value FROM knn_store.m000000000000_lost)
          OFFSET 0) checked (trusted)
) access (trusted, indexed);

CREATE OR REPLACE VIEW knn_store.m000000000000_home AS SELECT (SELECT home FROM knn_store.m000000000000_state), 'owner'::name AS table_owner;

-- A join is not updatable, so no privilege on this view lets a role write the history.
CREATE OR REPLACE VIEW knn_store.m000000000000_merges WITH (security_barrier) AS
SELECT number, id, keys FROM knn_store.m000000000000_history, (SELECT) no_columns WHERE (SELECT ticket IS NOT NULL FROM knn_store.m000000000000_gate);

-- Hands a ticket to a function that runs as the reader. The question comes through a setting.
CREATE OR REPLACE VIEW knn_store.m000000000000_visible WITH (security_barrier) AS
SELECT proposed.keys, proposed.reach FROM knn_store.m000000000000_state state, knn_store.m000000000000_walk_visible(
    (SELECT knn._ticket(state.policy_secret) FROM knn_store.m000000000000_gate WHERE open_to_policies),
    current_setting('knn.question'), current_setting('search_path')) proposed;

CREATE CONSTRAINT TRIGGER m000000000000_rung AFTER INSERT ON knn_store.m000000000000_bell INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION knn_store.m000000000000_answer_bell();
ALTER TABLE knn_store.m000000000000_bell ENABLE ALWAYS TRIGGER m000000000000_rung;

CREATE MATERIALIZED VIEW knn_store.m000000000000_restored AS SELECT knn_store.m000000000000_after_restore() AS checked;

-- A key is logged before its row is written, so that a search within the same statement finds the row.
-- If other triggers or a generated key could yet change the row, it is logged again afterwards.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_record() RETURNS trigger
LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $body$
DECLARE
    source oid;
    exposed boolean;
    overruled boolean;
    lost boolean;
    old_key bigint;
    new_key bigint;
    has_backlog boolean;
    entry bigint;
BEGIN
    -- The catalog query below takes most of this function's time, so the later rows of a bulk DELETE skip it.
    -- A writer can forge the setting. The checks that protect other roles are therefore repeated here, from the
    -- catalog cache, and a key of a built-in type runs no cast of the table's owner.
    IF TG_OP = 'DELETE' AND current_setting('knn.bulk_delete_m000000000000', true) = 'on' THEN
        BEGIN
            source := to_regclass('"public"."homes"');
            IF (source = TG_RELID OR source = pg_partition_root(TG_RELID)) AND pg_typeof(OLD.id)::oid < 16384
               AND (has_table_privilege(source, 'SELECT') AND NOT row_security_active(source)
                   AND has_table_privilege('knn_store.m000000000000_log'::regclass, 'INSERT')
                   AND has_sequence_privilege('knn_store.m000000000000_logged'::regclass, 'USAGE')
                   AND has_schema_privilege('knn_store', 'USAGE')) THEN
                old_key := OLD.id::bigint;
            END IF;
        EXCEPTION WHEN OTHERS THEN
            NULL;
        END;
        IF old_key IS NOT NULL THEN
            entry := nextval('knn_store.m000000000000_logged');
            INSERT INTO knn_store.m000000000000_log (id, key) VALUES (entry, old_key);
            IF entry % 255 = 0 THEN
                BEGIN
                    PERFORM knn_store.m000000000000_schedule_maintenance(255, false, ARRAY[old_key]);
                EXCEPTION WHEN OTHERS THEN
                    NULL;
                END;
            END IF;
            RETURN OLD;
        END IF;
    END IF;

    -- Each expression here is compiled anew in every transaction, so the usual path has few.
    -- Nothing is written inside this block, so it costs no subtransaction id.
    BEGIN
        -- No key goes where a role could read it that may not read the row. And the casts of a table's new owner
        -- must not run as its old one.
        SELECT oid, CASE WHEN relrowsecurity THEN knn._is_exposed('m000000000000', oid) END,
               TG_WHEN = 'BEFORE' AND TG_OP <> 'DELETE' AND (false OR EXISTS (
                   SELECT FROM pg_trigger WHERE tgrelid = TG_RELID AND tgname > 'zzzz_knn_n' AND tgtype & 3 = 3)),
               NOT (has_table_privilege(oid, 'SELECT') AND NOT row_security_active(oid)
                   AND has_table_privilege('knn_store.m000000000000_log'::regclass, 'INSERT')
                   AND has_sequence_privilege('knn_store.m000000000000_logged'::regclass, 'USAGE')
                   AND has_schema_privilege('knn_store', 'USAGE'))
                   OR pg_get_userbyid(relowner) NOT IN (current_user, 'owner')
                   -- An older snapshot cannot tell what has become of the table since.
                   OR xmax <> '0' AND current_setting('transaction_isolation') <> 'read committed'
                      AND age(xmax) <= age(pg_snapshot_xmin(pg_current_snapshot())::xid),
               pg_sequence_last_value('knn_store.m000000000000_backlog') > 0
        INTO source, exposed, overruled, lost, has_backlog FROM pg_class WHERE oid = to_regclass('"public"."homes"');
        IF (source = TG_RELID OR source = pg_partition_root(TG_RELID)) IS NOT TRUE OR exposed OR overruled THEN
            IF source IS NULL OR source <> TG_RELID AND source NOT IN (SELECT pg_partition_ancestors(TG_RELID)) THEN
                -- Our table under another name, or else a stranger's: anyone can attach this function.
                IF NOT EXISTS (SELECT FROM knn_store.m000000000000_state, unnest(seen) member
                    WHERE starts_with(member, TG_RELID || ' ')) THEN
                    RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
                END IF;
                lost := true;
            ELSIF overruled THEN
                PERFORM set_config('knn.unseen_m000000000000', knn._get_statement_id(), true);
                RETURN NEW;
            END IF;
            lost := lost OR exposed IS TRUE;
        END IF;
        IF TG_OP <> 'INSERT' AND NOT lost THEN
            IF TG_OP = 'UPDATE' AND record_image_eq(
                ROW(OLD.area,
                    OLD.id,
                    OLD.price,
                    OLD.rooms,
                    OLD.town),
                ROW(NEW.area,
                    NEW.id,
                    NEW.price,
                    NEW.rooms,
                    NEW.town)
            ) THEN
                IF current_setting('transaction_isolation') <> 'read committed' THEN  -- Nor of triggers that are new.
                    PERFORM set_config('knn.unseen_m000000000000', 'perhaps', true) WHERE NOT knn._writing_unseen('m000000000000');
                END IF;
                RETURN NEW;
            END IF;
            old_key := nullif(OLD.id::bigint, NEW.id::bigint);
        END IF;
        new_key := CASE WHEN NOT lost THEN NEW.id::bigint END;
    EXCEPTION WHEN OTHERS THEN  -- A column was renamed, retyped or dropped. The write goes ahead regardless.
        lost := true;
    END;

    IF lost OR new_key IS NULL OR old_key IS NOT NULL THEN
        IF lost AND (NOT has_schema_privilege('knn_store', 'USAGE') OR 2 > (  -- As after a restore without grants.
            SELECT count(*) FROM pg_class WHERE relname IN ('m000000000000_log', 'm000000000000_logged')
              AND has_table_privilege(oid, CASE relkind WHEN 'S' THEN 'UPDATE' ELSE 'INSERT' END))) THEN
            PERFORM setval(oid, 2 + (hashtextextended(gen_random_uuid()::text, 0) & 4611686018427387903))
            FROM pg_class WHERE relname = 'm000000000000_lost' AND has_table_privilege(oid, 'UPDATE');
            RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
        END IF;
        INSERT INTO knn_store.m000000000000_log (id, key)
        SELECT nextval('knn_store.m000000000000_logged'), key FROM (VALUES (old_key), (new_key)) changed (key)
        WHERE key IS NOT NULL AND NOT lost
        UNION ALL SELECT nextval('knn_store.m000000000000_logged'), NULL WHERE lost;
        entry := CASE WHEN FOUND THEN currval('knn_store.m000000000000_logged') END;
    ELSE
        INSERT INTO knn_store.m000000000000_log (id, key) VALUES (nextval('knn_store.m000000000000_logged'), new_key) RETURNING id INTO entry;
    END IF;
    -- Both periods are odd, or regular writers could step over them for ever.
    IF entry % 15 = 0 OR exposed OR has_backlog OR pg_current_xact_id()::text::bigint % 191 = 0 THEN
        BEGIN
            IF knn_store.m000000000000_schedule_maintenance(CASE WHEN entry % 15 = 0 THEN 15 ELSE 0 END, exposed,
                   CASE WHEN NOT lost THEN ARRAY[old_key, new_key] END) >= knn._bulk_write_rows()
               AND TG_OP = 'DELETE' AND NOT lost THEN
                PERFORM set_config('knn.bulk_delete_m000000000000', 'on', true);
            END IF;
        EXCEPTION WHEN OTHERS THEN
            NULL;
        END;
    END IF;
    IF TG_OP = 'DELETE' THEN
        RETURN OLD;
    END IF;
    RETURN NEW;
END $body$;

-- Called by the row trigger, for about `row_count` logged rows. `current_keys` are those of the row that is about to be
-- written, or NULL if it could not be logged. Returns the approximate number of rows that this transaction has logged.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_schedule_maintenance(row_count integer, is_exposed boolean, current_keys bigint[])
RETURNS bigint LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    logged_rows bigint := knn._get_counter('logged_rows', 'm000000000000') + row_count;
    backlog bigint := pg_sequence_last_value('knn_store.m000000000000_backlog');
BEGIN
    IF row_count > 0 THEN
        PERFORM set_config('knn.logged_rows_m000000000000', logged_rows::text, true),
            set_config('knn.logged_at_m000000000000', knn._get_statement_id(), true);
    END IF;
    -- The reads of a batch would make serializable writers conflict.
    IF is_exposed IS NOT TRUE AND current_setting('transaction_isolation') = 'serializable' THEN
        RETURN logged_rows;
    ELSIF NOT knn._is_maintenance_requested('m000000000000') THEN
        IF is_exposed OR backlog > 0 OR logged_rows >= knn._bulk_write_rows()
           OR pg_current_xact_id()::text::bigint % 191 = 0
           OR (SELECT checked <> seen AND failure IS NULL FROM knn_store.m000000000000_state) THEN
            INSERT INTO knn_store.m000000000000_bell DEFAULT VALUES;
            DELETE FROM knn_store.m000000000000_bell WHERE true;
            PERFORM set_config('knn.maintenance_requested_m000000000000', 'on', true);
        END IF;
    ELSIF backlog = 2 AND current_keys IS NOT NULL THEN
        PERFORM knn_store.m000000000000_merge_in_statement(logged_rows, current_keys);
    END IF;
    RETURN logged_rows;
END $body$;

-- Merges at doubling intervals, up to 4,096 rows, and leaves nine tenths of any timeout to the statement.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_merge_in_statement(logged_rows bigint, current_keys bigint[]) RETURNS void
LANGUAGE plpgsql VOLATILE SET lock_timeout = '1ms' AS $body$
DECLARE
    merged_rows bigint := knn._get_counter('merged_rows', 'm000000000000');
BEGIN
    IF logged_rows - merged_rows < least(greatest(merged_rows, knn._bulk_write_rows()), 4096)
       OR clock_timestamp() > knn._time_limit(0.1) THEN
        RETURN;
    END IF;
    -- Outside the block below, so that a merge that fails is not retried before the next interval.
    PERFORM set_config('knn.merged_rows_m000000000000', logged_rows::text, true);
    -- Inside a BEFORE trigger that fires after ours, the outer statement has logged a row that it has not written yet.
    IF pg_trigger_depth() > 1 AND EXISTS (
        SELECT FROM knn._family(to_regclass('"public"."homes"')) member JOIN pg_trigger ON tgrelid = member
        WHERE tgname > 'zzzz_knn_n' AND tgtype & 3 = 3) THEN
        RETURN;
    END IF;
    BEGIN
        -- Three entries for each new one, which also drains the backlog.
        PERFORM knn_store.m000000000000_upkeep(clock_timestamp(), 3 * (logged_rows - merged_rows));
        -- The merge may have consumed the current row's entries before that row is written.
        INSERT INTO knn_store.m000000000000_log (id, key)
        SELECT nextval('knn_store.m000000000000_logged'), key FROM unnest(current_keys) key WHERE key IS NOT NULL;
    EXCEPTION WHEN OTHERS THEN
        NULL;
    END;
END $body$;

CREATE OR REPLACE FUNCTION knn_store.m000000000000_run_commit_maintenance() RETURNS void
LANGUAGE plpgsql VOLATILE
SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_hashjoin = off SET enable_mergejoin = off AS $body$
DECLARE
    logged_rows bigint := knn._get_counter('logged_rows', 'm000000000000');
    is_bulk_write boolean := logged_rows >= knn._bulk_write_rows();
    exceeds_batch boolean := logged_rows > 5000;
    has_merged boolean := knn._get_counter('merged_rows', 'm000000000000') > 0;
    source oid := to_regclass('"public"."homes"');
    -- 50 ms for all models of the table together. Each has two triggers.
    deadline timestamptz := clock_timestamp() + interval '1 ms' * (
        SELECT greatest(100 / greatest(count(*), 2), 8) FROM pg_trigger
        WHERE tgrelid = source AND starts_with(tgname, 'zzzz_knn_'));
    merged bigint := 0;
    done boolean := false;
    backlog bigint;
BEGIN
    IF is_bulk_write AND current_setting('knn.logged_at_m000000000000') = knn._get_statement_id()
       AND (exceeds_batch AND current_setting('knn.bulk_delete_m000000000000', true) = 'on') IS NOT TRUE THEN
        SELECT * INTO merged, done FROM knn_store.m000000000000_upkeep(deadline, 2 * logged_rows + 64);
    ELSIF has_merged OR NOT exceeds_batch THEN
        SELECT * INTO merged, done FROM knn_store.m000000000000_upkeep(deadline, 0);
    END IF;
    backlog := coalesce(pg_sequence_last_value('knn_store.m000000000000_backlog'), 0);
    PERFORM setval('knn_store.m000000000000_backlog', new_backlog) FROM (SELECT CASE
        WHEN has_merged AND (exceeds_batch OR NOT done) THEN backlog
        WHEN done THEN 0
        WHEN is_bulk_write AND merged < logged_rows THEN least(backlog + 1, 2)
        WHEN merged > 0 THEN 1
        ELSE least(backlog, 1) END) next (new_backlog)
    WHERE new_backlog <> backlog;
END $body$;

-- The deferred trigger. If it fails, the keys stay in the log, where searches find them.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_answer_bell() RETURNS trigger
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
    PERFORM knn._secure('m000000000000', true) WHERE knn._is_exposed('m000000000000', to_regclass('"public"."homes"'));
    IF current_setting('transaction_isolation') <> 'serializable' THEN
        PERFORM knn_store.m000000000000_run_commit_maintenance();
    END IF;
    RETURN NULL;
EXCEPTION WHEN OTHERS THEN
    RETURN NULL;
END $body$;

-- A restore refreshes materialized views last, and so checks the restored table with nobody asking.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_after_restore() RETURNS boolean
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $body$
BEGIN
    UPDATE knn_store.m000000000000_state SET home = NULL
    WHERE (SELECT bool_and(oid <> home) FROM pg_trigger WHERE tgname = ANY (knn._triggers('m000000000000')));
    -- A model without an index identifies its table by OID, which the restore has changed.
    UPDATE knn_store.m000000000000_state SET home = to_regclass('"public"."homes"')
    WHERE NOT true AND EXISTS (SELECT FROM knn._recipes WHERE id = 'm000000000000' AND knn._is_attached(recipe, id));
    UPDATE knn_store.m000000000000_state SET seen = '{}', checked = '{}' WHERE seen <> '{}';
    RETURN CASE WHEN FOUND OR EXISTS (SELECT FROM knn._recipes WHERE id = 'm000000000000')
        THEN (knn_store.m000000000000_upkeep('infinity', 0)).done END;
EXCEPTION WHEN OTHERS THEN
    RETURN false;
END $body$;

-- Works until the deadline, and beyond it until it has merged `quota` entries, but never near a timeout.
-- Four rows that it reconciles count as one entry, so the work stays proportional to `quota` on a table of any size.
-- `done`: nothing is left that more time would mend.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_upkeep(deadline timestamptz, quota bigint, OUT merged bigint, OUT done boolean)
LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET row_security = off
SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_hashjoin = off SET enable_mergejoin = off AS $body$
#variable_conflict use_variable
DECLARE
    state knn_store.m000000000000_state;
    source oid := to_regclass('"public"."homes"');
    stamp knn._stamp;
    latest timestamptz := knn._time_limit();
    in_commit boolean := pg_trigger_depth() > 0;  -- The steps of planting are too long for a writer.
    started timestamptz;
    batch record;
    entries integer := CASE WHEN 0 > 64 THEN 16 ELSE 256 END;
    compared integer := 4 * entries;
BEGIN
    merged := 0;
    done := NOT true OR NOT EXISTS (SELECT FROM knn_store.m000000000000_state) OR knn._is_subscribed('m000000000000');
    IF done THEN  -- The index is not this server's to change, so the log serves nobody.
        DELETE FROM knn_store.m000000000000_log WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM knn_store.m000000000000_log LIMIT 1000 + quota FOR UPDATE SKIP LOCKED));
        RETURN;
    END IF;
    SELECT * INTO state FROM knn_store.m000000000000_state FOR UPDATE SKIP LOCKED;
    -- A refresh may have finished since this function was called.
    IF NOT FOUND OR (SELECT fit.id FROM knn_store.m000000000000_fit fit) IS DISTINCT FROM '00000000-0000-0000-0000-000000000000'::uuid THEN
        RETURN;
    END IF;
    stamp := knn._stamp_of(source, '{id,area,rooms,town,price}'::text[], 'm000000000000');
    -- Rows written between this snapshot and the triggers that it has just made are neither logged nor seen.
    IF current_setting('transaction_isolation') NOT LIKE 'read%committed'
       AND EXISTS (SELECT FROM pg_trigger t WHERE t.oid = stamp.home AND age(t.xmin) BETWEEN -1e8 AND 0) THEN
        RETURN;
    END IF;
    IF stamp.members <> state.seen OR state.lost <> (SELECT last_value FROM knn_store.m000000000000_lost) OR state.failure IS NOT NULL
       OR knn._is_exposed('m000000000000', source) THEN
        state := knn_store.m000000000000_doubt(state, stamp, false);
    END IF;
    state.key_index := knn._key_index(source, '{id}'::text[]);
    IF state.failure IS NULL THEN  -- The table's privileges can change at any time.
        PERFORM knn._revoke_leaking_grants('m000000000000', source, '{id,area,rooms,town,price}'::text[]);
    END IF;

    LOOP
        started := clock_timestamp();
        EXIT WHEN started > latest OR started > deadline AND merged >= quota;
        WITH gone AS (
            DELETE FROM knn_store.m000000000000_log log WHERE log.ctid = ANY (ARRAY(
                -- Each part of the pending entries has a limit of its own, or every step would sort all of them.
                SELECT entry.ctid FROM (
                    (SELECT log.ctid, log.* FROM knn_store.m000000000000_log log WHERE log.xid = ANY (state.open)
                     ORDER BY log.xid, log.id LIMIT entries)
                    UNION ALL
                    (SELECT log.ctid, log.* FROM knn_store.m000000000000_log log WHERE (log.xid, log.id) > (state.last_xid, state.last_id)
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
                state := knn_store.m000000000000_doubt(state, stamp, true);
            END IF;
        END IF;
        BEGIN
            IF state.failure IS NOT NULL THEN  -- The entries are dropped, or the log would grow without end.
                done := batch.taken < entries;
                entries := 8192;
            ELSIF batch.taken > 0 THEN
                state.row_count := state.row_count + knn_store.m000000000000_place(array_remove(batch.keys, NULL));
                IF state.classes IS NOT NULL THEN
                    state.classes := knn_store.m000000000000_update_classes(
                        (SELECT (fit.space).sized FROM knn_store.m000000000000_fit fit), state.classes, array_remove(batch.keys, NULL));
                END IF;
                state.merge_number := state.merge_number + 1;
                state.merge_id := gen_random_uuid();
                INSERT INTO knn_store.m000000000000_history VALUES (state.merge_number, state.merge_id, array_remove(batch.keys, NULL));
                DELETE FROM knn_store.m000000000000_history history WHERE history.number = state.merge_number - 500;
                done := batch.taken < entries AND NOT state.untidy AND state.checked @> stamp.members
                    AND NOT EXISTS (SELECT FROM knn_store.m000000000000_cells_a c WHERE c.capacity >= knn._to_fill());
                entries := least(knn._next_size(batch.taken, entries, started,
                    CASE WHEN merged < quota THEN latest ELSE least(deadline, latest) END), 8192);
            ELSIF in_commit AND EXISTS (SELECT FROM knn_store.m000000000000_cells_a c WHERE c.capacity >= knn._to_fill()) THEN
                done := true;
            ELSIF knn_store.m000000000000_plant(knn._of_sample()) THEN
                NULL;
            ELSIF NOT state.untidy AND state.checked @> stamp.members THEN
                done := NOT knn_store.m000000000000_plant(knn._to_fill());
            ELSIF (CASE WHEN in_commit THEN true ELSE NOT knn_store.m000000000000_sow() END) THEN
                state := knn_store.m000000000000_reconcile(state, compared);
                quota := quota - compared / 4;
                compared := greatest(knn._next_size(compared, compared, started, least(deadline, latest)),
                    least(knn._next_size(compared, compared, started, latest), 4 * (quota - merged)));
            END IF;
            -- A scan cannot stop at the deadline, so a writer scans only a small table.
            IF false AND done AND state.failure IS NULL AND knn._needs_class_scan(state.classes)
               AND (NOT in_commit OR state.row_count <= 50000)
               AND clock_timestamp() + state.row_count * interval '2 microseconds' < latest THEN
                state.classes := knn_store.m000000000000_scan_classes((SELECT (fit.space).sized FROM knn_store.m000000000000_fit fit));
            END IF;
        EXCEPTION WHEN data_exception OR integrity_constraint_violation OR syntax_error_or_access_rule_violation THEN
            state := knn_store.m000000000000_doubt(state, stamp, true);
            IF SQLSTATE = '22P02' AND state.row_count > 0 THEN
                -- A stored key is no longer a value of its type, as when an enum's label was renamed.
                DELETE FROM knn_store.m000000000000_rows_a WHERE true;
                state.row_count := 0;
                state.classes := NULL;
            ELSE
                state.failure := coalesce(state.failure, format('indexing its rows failed with SQLSTATE %s', SQLSTATE));
            END IF;
        END;
        EXIT WHEN done;
    END LOOP;

    UPDATE knn_store.m000000000000_state old
    SET (secret, row_count, merge_number, merge_id, last_xid, last_id, open, seen, checked, lost, home, places,
         key_index, untidy, reached, failure, classes)
      = (gen_random_uuid(), state.row_count, state.merge_number, state.merge_id, state.last_xid, state.last_id,
         state.open, state.seen, state.checked, state.lost, state.home, state.places,
         state.key_index, state.untidy, state.reached, state.failure, state.classes)
    WHERE old IS DISTINCT FROM state;
    IF done AND NOT in_commit AND pg_sequence_last_value('knn_store.m000000000000_backlog') > 0 THEN
        PERFORM setval('knn_store.m000000000000_backlog', 0);
    END IF;
END $body$;

-- Why the index cannot follow the table for now, if it cannot.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_obstacle(state knn_store.m000000000000_state) RETURNS text
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    source oid := to_regclass('"public"."homes"');
    recipe jsonb := (SELECT recipe FROM knn._recipes WHERE id = 'm000000000000');
BEGIN
    RETURN CASE
        WHEN recipe IS NULL OR (SELECT scaling IS NULL FROM knn_store.m000000000000_fit) THEN 'it has no fit'
        WHEN pg_relation_size('knn_store.m000000000000_cells_a') = 0 THEN 'it was restored without its index'
        ELSE coalesce(knn._damage('m000000000000', recipe, state.home, state.places), knn._unwatched(source, 'm000000000000'), CASE
            WHEN row_security_active(source) OR NOT has_table_privilege(source, 'SELECT')
            THEN format('role %I, which its index belongs to, may not read every row', current_user)
            WHEN pg_get_userbyid(knn._owner(source)) NOT IN (current_user, 'owner')
            THEN 'its table has a new owner'
            WHEN knn._is_exposed('m000000000000', source) THEN 'its table has row-level security, and its index not yet'
            WHEN knn._generated_from(source, '{id,area,rooms,town,price}'::text[]) <> '0'
            THEN 'a generated column has a new expression' END) END;
END $body$;

-- Takes note of a new stamp, and goes on trusting only the members that it leaves as they were.
-- With `lost`, changes went unrecorded, and it trusts none.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_doubt(state knn_store.m000000000000_state, stamp knn._stamp, lost boolean) RETURNS knn_store.m000000000000_state
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    source oid := to_regclass('"public"."homes"');
    recipe jsonb := (SELECT recipe FROM knn._recipes WHERE id = 'm000000000000');
BEGIN
    PERFORM knn._check_snapshot(source);
    lost := lost OR state.lost <> (SELECT last_value FROM knn_store.m000000000000_lost);
    state.failure := knn_store.m000000000000_obstacle(state);
    IF state.failure IS NULL THEN
        state.home := stamp.home;
        -- Sessions that have written keep plans for the old types, which fail, until the function's row changes.
        IF lost OR NOT state.seen <@ stamp.members THEN
            ALTER FUNCTION knn_store.m000000000000_record() COST 100;
        END IF;
        state.places := knn._get_column_numbers(source, recipe);
        -- A column may have a new type, by which queries must then be read.
        UPDATE knn_store.m000000000000_fit fit SET space = present
        FROM knn._space_of(knn._retyped(recipe), (SELECT scaling FROM knn_store.m000000000000_fit)) present
        WHERE ((fit.space).forms, (fit.space).sized) <> (present.forms, present.sized);
    END IF;
    state.untidy := state.untidy OR lost OR state.seen = '{}' OR NOT state.seen <@ stamp.members;
    state.checked := ARRAY(SELECT member FROM unnest(stamp.members) member
        WHERE member = ANY (state.checked) AND NOT lost);
    state.seen := stamp.members;
    state.lost := (SELECT last_value FROM knn_store.m000000000000_lost);
    state.reached := NULL;
    state.key_index := NULL;
    -- After a restore, the ids of transactions in the log are another server's.
    SELECT '0', 0, '{}' INTO state.last_xid, state.last_id, state.open;
    -- No keys describe what happened, so clients must read everything again.
    DELETE FROM knn_store.m000000000000_history WHERE true;
    state.merge_id := gen_random_uuid();
    INSERT INTO knn_store.m000000000000_history VALUES (state.merge_number, state.merge_id, '{}');
    RETURN state;
END $body$;

-- One step, over about `most` rows. It goes by key: between steps a row can move to another page and not be logged.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_reconcile(state knn_store.m000000000000_state, most integer) RETURNS knn_store.m000000000000_state
LANGUAGE plpgsql VOLATILE SET enable_mergejoin = on SET work_mem = '64MB' AS $body$
DECLARE
    member text := (SELECT min(each) FROM unnest(state.seen) each WHERE each <> ALL (state.checked));
    relation regclass := split_part(member, ' ', 1)::oid;
    part text;
    last text;
BEGIN
    IF state.untidy THEN
        EXECUTE $sql$
            SELECT r.key FROM knn_store.m000000000000_rows_a r
            WHERE $1 IS NULL OR r.key > $1::bigint ORDER BY 1 OFFSET $2 LIMIT 1
        $sql$ INTO last USING state.reached, most;
        EXECUTE $sql$
            INSERT INTO knn_store.m000000000000_log (id, key)
            SELECT nextval('knn_store.m000000000000_logged'), r.key FROM knn_store.m000000000000_rows_a r
            WHERE ($1 IS NULL OR r.key > $1::bigint) AND ($2 IS NULL OR r.key <= $2::bigint)
              AND NOT EXISTS (
                  SELECT FROM "public"."homes" _s WHERE _s.id OPERATOR(pg_catalog.=) r.key::bigint AND (true OR _s.id::bigint = r.key)
                    AND (NOT true OR $1 IS NULL OR _s.id OPERATOR(pg_catalog.>) $1::bigint))
        $sql$ USING state.reached, last;
        state.untidy := last IS NOT NULL;
    ELSE
        part := CASE WHEN has_table_privilege(relation, 'SELECT') AND NOT row_security_active(relation)
            THEN format('ONLY %s _s', relation)
            ELSE format('(SELECT * FROM %s WHERE tableoid = %s) _s', '"public"."homes"', relation::oid) END;
        EXECUTE $sql$
            SELECT _s.id::text FROM (
                SELECT _s.id FROM $sql$ || part || $sql$ WHERE _s.id IS NOT NULL AND ($1 IS NULL OR _s.id OPERATOR(pg_catalog.>) $1::bigint)
                ORDER BY _s.id OFFSET $2 LIMIT 1) _s
        $sql$ INTO last USING state.reached, most;
        -- Integers lie in the same order on both sides, which can then be read in step.
        EXECUTE $sql$
            INSERT INTO knn_store.m000000000000_log (id, key)
            SELECT nextval('knn_store.m000000000000_logged'), _s.id::bigint FROM (SELECT $3) q (sized), $sql$ || part || $sql$
            LEFT JOIN knn_store.m000000000000_rows_a r ON r.key = _s.id
                AND (NOT true OR $1 IS NULL OR r.key > $1::bigint)
            WHERE ($1 IS NULL OR _s.id OPERATOR(pg_catalog.>) $1::bigint) AND ($2 IS NULL OR _s.id OPERATOR(pg_catalog.<=) $2::bigint)
              AND CASE WHEN r.hash IS NULL THEN _s.id IS NOT NULL
                  AND abs(_s.area::float8) <= '1e100'
                  AND abs(_s.rooms::float8) <= '1e100'
                  -- The hash does not cover targets, and a merge must see each class that the class map lacks.
                  ELSE r.hash <> (hash_array_extended(ARRAY[_s.area::float8,
                      _s.rooms::float8], 1)
                      # hash_array_extended(ARRAY[_s.town::text COLLATE "C"], 2)) OR $4 IS NOT NULL AND abs(_s.price::float8) <= '1e100' AND EXISTS (
                      SELECT FROM unnest(ARRAY[(CASE WHEN abs(_s.price::float8) <= '1e100' THEN _s.price::text END) COLLATE "C"]::text[]) WITH ORDINALITY _c (label, target_number)
                      WHERE NOT $4 ? (_c.target_number || ':' || _c.label)) END
        $sql$ USING state.reached, last, (SELECT (space).sized FROM knn_store.m000000000000_fit), state.classes;
        IF last IS NULL THEN
            state.checked := ARRAY(SELECT each FROM unnest(state.seen) each WHERE each = ANY (state.checked || member));
        END IF;
    END IF;
    state.reached := last;
    RETURN state;
END $body$;

-- Index these rows anew. Returns by how many rows the index grew.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_place(keys bigint[]) RETURNS bigint
LANGUAGE plpgsql VOLATILE AS $body$
#variable_conflict use_variable
DECLARE
    q record;
    basis knn._vector[];
    centre float8[];
    factor float8[];
    origin float8[];
    removed bigint;
    added bigint;
    sampled integer[];
    left_cells bigint[];
BEGIN
    SELECT (fit.space).mean, (fit.space).mean_vector, (fit.space).sized, fit.sketcher, fit.basis, fit.graph,
           (fit.space).knots, (fit.space).levels, (fit.space).slopes, (fit.space).slots
    INTO q FROM knn_store.m000000000000_fit fit;
    SELECT q.basis, (q.sketcher).centre, (q.sketcher).factor, (q.sketcher).origin INTO basis, centre, factor, origin;
    WITH gone AS (DELETE FROM knn_store.m000000000000_rows_a r WHERE r.key = ANY (keys) RETURNING r.cell)
    SELECT count(*), array_agg(gone.cell) INTO removed, left_cells FROM gone;
    IF false THEN  -- A new group is one leaf. With no sibling to tell it from, it needs no centre or radius.
        INSERT INTO knn_store.m000000000000_cells_a (id, capacity, parent, radius, vector)
        SELECT (SELECT coalesce(max(c.id), 0) FROM knn_store.m000000000000_cells_a c) + row_number() OVER (), 600, groups.root,
               'Infinity',
               array_fill(0::real, ARRAY[6])::knn._vector
        FROM (SELECT DISTINCT 0::bigint FROM "public"."homes" _s WHERE _s.id OPERATOR(pg_catalog.=) ANY (keys::bigint[]) AND _s.id IS NOT NULL
            AND abs(_s.area::float8) <= '1e100'
            AND abs(_s.rooms::float8) <= '1e100') groups (root)
        WHERE NOT EXISTS (SELECT FROM knn_store.m000000000000_cells_a c WHERE c.parent = groups.root);
    END IF;
    WITH RECURSIVE path (key, hash, sketch, cell, capacity, distance, radius) AS (
        SELECT _s.id::bigint,
            hash_array_extended(ARRAY[_s.area::float8,
                _s.rooms::float8], 1)
                # hash_array_extended(ARRAY[_s.town::text COLLATE "C"], 2),
            knn._sketch(q.sketcher, basis,
                ARRAY[_s.area::float8,
                _s.rooms::float8]::float8[],
                ARRAY[_s.town::text COLLATE "C"]::text[],
                NULL::jsonb,
                NULL::float8[])::knn._vector,
            0::bigint, 0, 0::float8, 0::float8
        FROM "public"."homes" _s
        WHERE _s.id OPERATOR(pg_catalog.=) ANY (keys::bigint[]) AND true AND _s.id IS NOT NULL
            AND abs(_s.area::float8) <= '1e100'
            AND abs(_s.rooms::float8) <= '1e100'
        UNION ALL
        SELECT path.key, path.hash, path.sketch, c.id, c.capacity, c.distance, c.radius
        FROM path, LATERAL (
            SELECT c.id, c.capacity, knn._l2(c.vector, path.sketch) AS distance, c.radius FROM knn_store.m000000000000_cells_a c
            WHERE c.parent = path.cell ORDER BY knn._l2(c.vector, path.sketch) LIMIT 1) c
        WHERE path.capacity = 0
    ), grown AS (
        -- With room to spare, or steadily drifting rows would rewrite their cells at every merge.
        UPDATE knn_store.m000000000000_cells_a c SET radius = beyond.distance * 1.02
        FROM (SELECT path.cell, max(path.distance) FROM path WHERE path.distance > path.radius GROUP BY 1)
             beyond (id, distance)
        WHERE c.id = beyond.id
    ), placed AS (
        -- Two rows may share a key for a while. If their values are the same too, one entry stands for both.
        INSERT INTO knn_store.m000000000000_rows_a (cell, vector, key, hash)
        SELECT DISTINCT ON (1, 3, 4) path.cell, path.sketch, path.key, path.hash FROM path WHERE path.capacity > 0
        RETURNING cell, key
    )
    -- Counting a leaf costs about as much as placing a few rows, so only a sample of them prompts it.
    SELECT count(*), array_agg(DISTINCT placed.cell) FILTER (WHERE hashtext(placed.key::text) % 64 = 0)
    INTO added, sampled FROM placed;
    IF q.graph IS NULL THEN  -- Moving a row would mean inserting it into the graph again.
        PERFORM knn_store.m000000000000_relieve(leaf) FROM unnest(sampled) leaf;
    END IF;
    WHILE false AND left_cells IS NOT NULL LOOP  -- So that a group that is gone leaves nothing.
        WITH emptied AS (
            DELETE FROM knn_store.m000000000000_cells_a c WHERE c.id = ANY (left_cells)
              AND NOT EXISTS (SELECT FROM knn_store.m000000000000_rows_a r WHERE r.cell = c.id)
              AND NOT EXISTS (SELECT FROM knn_store.m000000000000_cells_a child WHERE child.parent = c.id)
            RETURNING c.parent)
        SELECT array_agg(emptied.parent) INTO left_cells FROM emptied;
    END LOOP;
    RETURN added - removed;
END $body$;

CREATE OR REPLACE FUNCTION knn_store.m000000000000_subtree(top integer) RETURNS integer[]
LANGUAGE sql STABLE AS $body$
    WITH RECURSIVE below (id) AS (
        SELECT top
        UNION ALL
        SELECT c.id FROM below, LATERAL (SELECT id FROM knn_store.m000000000000_cells_a WHERE parent = below.id OFFSET 0) c)
    SELECT ARRAY(SELECT id FROM below LIMIT 201)
$body$;

CREATE OR REPLACE FUNCTION knn_store.m000000000000_relieve(leaf integer) RETURNS void
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    top integer := leaf;
    above integer := leaf;
    size integer;
BEGIN
    IF (SELECT capacity < (SELECT count(*) FROM knn_store.m000000000000_rows_a WHERE cell = leaf) FROM knn_store.m000000000000_cells_a
        WHERE id = leaf AND capacity > 0 AND capacity < knn._to_fill()) IS NOT TRUE THEN
        RETURN;
    END IF;
    -- Rows that drift one way, as dates do, would grow a chain. Rebuild the largest small subtree that is too deep.
    FOR height IN 1 .. 12 LOOP
        above := (SELECT id FROM knn_store.m000000000000_cells_a WHERE id = (SELECT parent FROM knn_store.m000000000000_cells_a WHERE id = above));
        size := cardinality(knn_store.m000000000000_subtree(above));
        EXIT WHEN above IS NULL OR size > 200;
        top := CASE WHEN height > 2 + log(4, size) THEN above ELSE top END;
    END LOOP;
    PERFORM knn_store.m000000000000_split(top);
END $body$;

CREATE OR REPLACE FUNCTION knn_store.m000000000000_split(top integer) RETURNS void
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    old integer[] := knn_store.m000000000000_subtree(top);
    size bigint := (SELECT count(*) FROM knn_store.m000000000000_rows_a WHERE cell = ANY (old));
    children record := knn_store.m000000000000_divide(top, least(size / 200 + 1, 32)::integer);
BEGIN
    UPDATE knn_store.m000000000000_cells_a SET capacity = 2 * size WHERE id = ANY (old) AND capacity > 0 AND children.ids IS NULL;
    PERFORM knn_store.m000000000000_split(child) FROM unnest(children.ids, children.sizes) made (child, members)
    WHERE members > 600 AND members < 0.95 * size;
END $body$;

-- Share out all the rows below a cell among new children of it. There are none if the rows are equal.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_divide(top integer, fan integer, OUT ids integer[], OUT sizes bigint[])
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    old integer[] := knn_store.m000000000000_subtree(top);
    first integer := (SELECT max(id) FROM knn_store.m000000000000_cells_a);
    sample knn._vector[] := ARRAY(
        SELECT vector FROM knn_store.m000000000000_rows_a WHERE cell = ANY (old) ORDER BY hashtext(key::text) LIMIT 24 * fan);
    centres knn._vector[] := ARRAY(SELECT DISTINCT unnest(sample[:fan]));
BEGIN
    FOR round IN 1 .. 3 LOOP
        centres := ARRAY(
            SELECT knn._mean(point) FROM unnest(sample) point
            GROUP BY (SELECT n FROM unnest(centres) WITH ORDINALITY c (centre, n) ORDER BY knn._l2(centre, point)
                LIMIT 1));
    END LOOP;
    IF cardinality(centres) < 2 THEN
        RETURN;
    END IF;
    DELETE FROM knn_store.m000000000000_cells_a WHERE id = ANY (old[2:]);
    UPDATE knn_store.m000000000000_cells_a SET capacity = 0 WHERE id = top;
    -- Written out again in order, so that each new leaf lies on few pages.
    WITH gone AS (
        DELETE FROM knn_store.m000000000000_rows_a WHERE cell = ANY (old) RETURNING vector AS sketch, key, hash
    ), moved AS (
        INSERT INTO knn_store.m000000000000_rows_a (cell, vector, key, hash)
        SELECT (SELECT first + n FROM unnest(centres) WITH ORDINALITY c (centre, n) ORDER BY knn._l2(centre, sketch)
            LIMIT 1),
               sketch, key, hash
        FROM gone ORDER BY 1 RETURNING cell, vector AS sketch
    ), children AS (
        SELECT cell, count(*) AS members, max(knn._l2(sketch, centres[cell - first])) AS radius
        FROM moved GROUP BY cell
    ), made AS (
        INSERT INTO knn_store.m000000000000_cells_a (id, parent, capacity, radius, vector)
        SELECT cell, top, greatest(600, members * 5 / 4), radius, centres[cell - first] FROM children
    )
    SELECT array_agg(cell), array_agg(members) INTO ids, sizes FROM children;
END $body$;

-- Logs the sample, if the index is still one leaf and the table is large. Returns whether it did.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_sow() RETURNS boolean
LANGUAGE plpgsql VOLATILE AS $body$
#variable_conflict use_variable
DECLARE
    pages bigint;
    share float8;
BEGIN
    -- A step would be too long with very long sketches, which fill a page each anyway, or for a short timeout.
    IF false OR 6 > 400 OR knn._time_limit() < statement_timestamp() + interval '1 s'
       OR (SELECT c.id > 1 OR c.capacity <> 600 FROM knn_store.m000000000000_cells_a c ORDER BY c.id DESC LIMIT 1) THEN
        RETURN false;
    END IF;
    pages := (SELECT sum(pg_relation_size(member)) / 8192 FROM knn._family(to_regclass('"public"."homes"')) member);
    IF pages < 128 THEN
        RETURN false;
    END IF;
    share := least(8192.0 / pages, 1);  -- Of the pages, so that this step is short at any size.
    INSERT INTO knn_store.m000000000000_log (id, key)
    SELECT nextval('knn_store.m000000000000_logged'), _s.id::bigint FROM "public"."homes" _s TABLESAMPLE SYSTEM (100 * share) REPEATABLE (0)
    WHERE _s.id IS NOT NULL AND hashtext(_s.ctid::text) & 65535 < 65536 * least(1 / share / knn._sparsity(), 0.1);
    UPDATE knn_store.m000000000000_cells_a c SET capacity = knn._of_sample() WHERE c.id = 1;
    RETURN true;
END $body$;

-- Deals with one cell that is at this stage. Returns whether there was one.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_plant(stage integer) RETURNS boolean
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    top integer := (SELECT id FROM knn_store.m000000000000_cells_a WHERE capacity = stage AND capacity >= knn._to_fill() LIMIT 1);
    size bigint;
    children record;
BEGIN
    IF top IS NULL THEN
        RETURN false;
    END IF;
    size := (SELECT count(*) FROM knn_store.m000000000000_rows_a WHERE cell = top);
    IF knn._next_capacity(stage, size) <> stage THEN
        UPDATE knn_store.m000000000000_cells_a SET capacity = knn._next_capacity(stage, size) WHERE id = top;
        RETURN true;
    END IF;
    -- The first leaf gives way to its children, which spares each search a level.
    SELECT * INTO children FROM knn_store.m000000000000_divide(CASE WHEN (SELECT max(id) FROM knn_store.m000000000000_cells_a) > 1 THEN top ELSE 0 END,
        knn._fan(size * CASE stage WHEN knn._of_sample() THEN knn._sparsity() ELSE 1 END));
    UPDATE knn_store.m000000000000_cells_a c
    SET capacity = CASE WHEN child.members < size THEN knn._next_capacity(stage, child.members)
                        WHEN stage = knn._of_sample() THEN knn._to_fill() ELSE 2 * size END
    FROM unnest(coalesce(children.ids, ARRAY[top]), coalesce(children.sizes, ARRAY[size])) child (id, members)
    WHERE c.id = child.id;
    RETURN true;
END $body$;

-- About `wanted` keys. Among them and the log's is every row that lies within `reach` of the point.
-- They are of the group that begins at `root`, of any if that is NULL, or from `among`. A role under row-level security
-- has its own ticket, which also opens the log, as `pending`. `roughly`: a graph may serve, and that is only likely.
-- NULL keys: the index cannot be used.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_walk(
    q knn._point, ticket bytea, root bigint, among bigint[], wanted integer, radius float8, roughly boolean,
    OUT keys bigint[], OUT reach float8, OUT pending bigint[])
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $body$
#variable_conflict use_variable
DECLARE
    head record;
    changed bigint[];    -- The keys in the log.
    sketcher knn._sketcher;
    probe knn._vector;
    rounding constant float8 := greatest(1e-5, 2::float8 ^ -22 * 6);
    slack float8;
    bound float8;               -- A row within reach has its sketch within this of the probe.
    edge float8;
    low knn._vector;            -- Two opposite corners of the box that holds those sketches.
    high knn._vector;
    queue bigint[] := ARRAY[root];  -- Cells still to visit, nearest first. Leaves are negative.
    floors float8[] := '{0}';   -- How near a row in each can be.
    stride integer := 1 + wanted / 150;
    rounds integer := 0;        -- Since there was a bound.
    due integer;                -- How many are visited in this round.
    opened integer;             -- Once the bound has settled, all the cells above the leaves are opened at once.
    leaves integer[];
    near record;                -- This round's keys, and the gaps between their sketches and the probe.
    taken integer;
    measures float8[];          -- Of the keys so far.
    graph record;
    effort integer;             -- While the graph is yet to be asked.
    setting text;
    iterative_scan text;
    rough boolean;              -- It has answered.
BEGIN
    SELECT fit.sketcher, fit.basis, fit.graph, knn._ticket(state.policy_secret) = ticket AS for_policy
    INTO head FROM knn_store.m000000000000_fit fit, knn_store.m000000000000_state state
    WHERE fit.id = '00000000-0000-0000-0000-000000000000' AND ticket IN (knn._ticket(state.secret), knn._ticket(state.policy_secret));
    IF NOT FOUND THEN
        RETURN;
    ELSIF NOT true OR head.for_policy THEN
        SELECT ARRAY(SELECT entry.key FROM (
            SELECT log.ctid, log.* FROM knn_store.m000000000000_log log WHERE log.xid = ANY (state.open)
            UNION ALL
            SELECT log.ctid, log.* FROM knn_store.m000000000000_log log
            WHERE (log.xid, log.id) > (state.last_xid, state.last_id)
            ) entry LIMIT 50001) INTO changed FROM knn_store.m000000000000_state state;
        IF array_position(changed, NULL) IS NOT NULL OR cardinality(changed) > 50000 OR NOT true AND NOT EXISTS (
            SELECT FROM pg_class WHERE oid = to_regclass('"public"."homes"') AND has_table_privilege(oid, 'SELECT')
              AND NOT row_security_active(oid) AND pg_get_userbyid(relowner) IN (current_user, 'owner')) THEN
            RETURN;
        END IF;
        pending := CASE WHEN head.for_policy THEN changed END;
    END IF;
    sketcher := head.sketcher;
    probe := knn._sketch(sketcher, head.basis, q.numbers, CASE WHEN NOT false THEN q.labels END, q.tags,
        q.components)::knn._vector;
    IF false AND NOT true AND q.levels IS NULL THEN
        SELECT (space).knots, (space).levels, (space).slopes, (space).slots INTO q.knots, q.levels, q.slopes, q.slots
        FROM knn_store.m000000000000_fit;
    END IF;
    slack := sketcher.floor
        + sketcher.per_length * knn._length(probe::knn._vector) * CASE WHEN '2'::float8 = 1 THEN sqrt(6) ELSE 1 END;
    IF head.graph IS NOT NULL THEN
        graph := knn._effort(head.graph, wanted, root);
        -- To tell a row's group takes the table, which is at hand only where the sketches need it.
        effort := CASE WHEN roughly AND radius = 'Infinity' AND NOT (true AND root <> 0 IS TRUE)
                       THEN graph.effort END;
    END IF;
    reach := radius;
    bound := knn._as_euclidean(reach, false, '0'::float8) * sketcher.stretch + slack;

    LOOP
        due := width_bucket(bound, floors);
        EXIT WHEN due = 0;
        IF '2'::float8 > 2 THEN
            edge := least(reach * 1.000001 + slack, 1e16);
            low := ARRAY(SELECT unnest(probe::real[]) - edge)::knn._vector;
            high := ARRAY(SELECT unnest(probe::real[]) + edge)::knn._vector;
            edge := (2.001 * edge + slack) * 6;
        ELSIF '2'::float8 NOT IN (1, 2) THEN
            edge := reach * sketcher.stretch_l1 + slack * 6;
        END IF;
        IF among IS NOT NULL THEN
            -- The sketch of a key in the log may be that of a hidden row, which had the key before.
            SELECT array_agg(r.key) AS keys, array_agg(r.gap) AS gaps INTO near FROM (
                SELECT r.key, knn._l2(r.vector, probe) FROM knn_store.m000000000000_rows_a r
                WHERE r.key = ANY (among) AND r.key NOT IN (SELECT unnest(changed))
                ORDER BY 2 LIMIT CASE WHEN true THEN wanted + 24 END) r (key, gap);
            floors := '{}';
        ELSIF effort IS NOT NULL THEN
            setting := current_setting('hnsw.ef_search');
            iterative_scan := current_setting('hnsw.iterative_scan');
            -- An iterative scan, pgvector 1.0's default, would make up for dead rows and may return rows out of order.
            PERFORM set_config('hnsw.ef_search', effort::text, true), set_config('hnsw.iterative_scan', 'off', true);
            -- Sort on the bare distance: wrapped in arithmetic, it cannot use the graph.
            due := graph.depth + effort / 2;
            SELECT (array_agg(r.key))[:due] AS keys, (array_agg(r.gap))[:due] AS gaps,
                   count(*) >= 0.97 * effort AS whole
            INTO near FROM (
                SELECT r.key, knn._l2(r.vector::public.vector(6), probe) FROM knn_store.m000000000000_rows_a r
                WHERE knn._dims(r.vector) = 6 ORDER BY 2 LIMIT effort) r (key, gap);
            PERFORM set_config('hnsw.ef_search', setting, true),
                set_config('hnsw.iterative_scan', iterative_scan, true);
            effort := NULL;
            IF root <> 0 AND near.whole THEN
                SELECT array_agg(r.key ORDER BY r.place) AS keys, array_agg(r.gap ORDER BY r.place) AS gaps,
                       count(*) FILTER (WHERE r.place <= graph.depth) >= wanted AS whole
                INTO near FROM unnest(near.keys, near.gaps) WITH ORDINALITY r (key, gap, place), LATERAL (
                    SELECT FROM "public"."homes" _s WHERE _s.id OPERATOR(pg_catalog.=) r.key::bigint AND 0::bigint = root LIMIT 1) _f;
            END IF;
            -- With rows that are dead, unreachable or of other groups the recall is unknown, so use the cells.
            CONTINUE WHEN NOT near.whole;
            floors := '{}';
            rough := true;
        ELSIF (CASE WHEN root IS NULL THEN true WHEN due > 64 AND rounds > 2 AND NOT false THEN
            due * 200.0 * (52 + pg_column_size(probe)) > 0.45 * pg_relation_size('knn_store.m000000000000_rows_a') END) THEN
            -- Where the cells rule out little, it is quicker to read every sketch in the order that they lie in.
            PERFORM set_config('enable_seqscan', 'on', true);
            SELECT array_agg(r.key) AS keys, array_agg(r.gap) AS gaps INTO near FROM (
                SELECT r.key, knn._l2(r.vector, probe) FROM knn_store.m000000000000_rows_a r
                WHERE knn._l2(r.vector, probe) <= bound AND true
                ORDER BY 2 LIMIT CASE WHEN true THEN wanted + 24 END) r (key, gap);
            PERFORM set_config('enable_seqscan', 'off', true);
            keys := NULL;
            measures := NULL;
            floors := '{}';
        ELSE
            opened := CASE WHEN rounds < 2 THEN least(due, stride) ELSE due END;
            due := least(due, stride);
            leaves := '{}';
            FOR i IN 1 .. due LOOP
                IF queue[i] < 0 THEN
                    leaves := leaves || (-queue[i])::integer;
                END IF;
            END LOOP;
            IF 0 > ALL (queue[:opened]) THEN
                queue := queue[due + 1:];
                floors := floors[due + 1:];
            ELSE
                -- A row is no nearer than its cell's ball, nor than the plane between that centre and the nearest.
                SELECT coalesce(array_agg(next.id), '{}'), coalesce(array_agg(next.floor), '{}') INTO queue, floors
                FROM (
                    SELECT * FROM (
                        SELECT CASE WHEN c.capacity > 0 THEN -c.id ELSE c.id END::bigint, greatest(
                            above.floor,
                            CASE WHEN '2'::float8 = 1 THEN knn._l2(c.centre, probe) ELSE c.distance END * (1 - rounding)
                                - c.radius * (1 + rounding),
                            (c.distance * c.distance * (1 - 3 * rounding) - c.radius * c.radius * rounding
                                - nearest.square) / (2 * knn._l2(c.centre, nearest.centre) + 1e-18))
                        FROM (SELECT unnest(queue[:opened]), unnest(floors[:opened])) above (id, floor),
                        LATERAL (SELECT c.vector, knn._l2(c.vector, probe) ^ 2 FROM knn_store.m000000000000_cells_a c
                                 WHERE c.parent = above.id ORDER BY knn._l2(c.vector, probe) LIMIT 1
                                ) nearest (centre, square),
                        LATERAL (SELECT c.id, c.capacity, c.radius, c.vector, knn._l2(c.vector, probe)
                                 FROM knn_store.m000000000000_cells_a c WHERE c.parent = above.id OFFSET 0
                                ) c (id, capacity, radius, centre, distance)
                        WHERE above.id >= 0
                        UNION ALL
                        SELECT * FROM (SELECT unnest(queue[due + 1:]), unnest(floors[due + 1:])) rest (id, floor)
                        WHERE rest.id < 0 OR rounds < 2
                        OFFSET 0
                    ) next (id, floor) WHERE next.floor <= bound ORDER BY next.floor
                ) next;
                CONTINUE WHEN leaves = '{}' AND reach = 'Infinity';
            END IF;
            SELECT array_agg(r.key) AS keys, array_agg(r.gap) AS gaps INTO near FROM (
                SELECT r.key, knn._l2(r.vector, probe) FROM knn_store.m000000000000_rows_a r
                WHERE r.cell = ANY (leaves) AND knn._l2(r.vector, probe) <= bound AND true
                ORDER BY 2 LIMIT CASE WHEN true THEN wanted + 24 END) r (key, gap);
        END IF;

        -- The likeliest first: they tighten the bound, which may spare measuring the rest.
        taken := 0;
        LOOP
            due := least(coalesce(width_bucket(bound, near.gaps), 0), 8 * taken + wanted + 24);
            EXIT WHEN due <= taken;
            IF true THEN
                IF keys IS NULL THEN
                    keys := near.keys[:due];
                    measures := near.gaps[:due];
                ELSE
                    SELECT array_agg(best.key), array_agg(best.measure) INTO keys, measures FROM (
                        SELECT unnest(near.keys[taken + 1 : due]), unnest(near.gaps[taken + 1 : due])
                        UNION ALL SELECT unnest(keys), unnest(measures)
                        ORDER BY 2 LIMIT wanted + 24) best (key, measure);
                END IF;
                reach := least(reach,
                    knn._from_euclidean((measures[wanted] + slack) * sketcher.stretch, false, '0'::float8));
            ELSE
                -- These sketches lose too much to rank by, so the rows are measured in the table. Not those that
                -- changed since: a ticket opens only what the index held.
                SELECT array_agg(best.key), array_agg(best.measure) INTO keys, measures FROM (
                    SELECT r.key, fine.measure FROM (SELECT unnest(near.keys[taken + 1 : due])) r (key), LATERAL (
                        SELECT sqrt((((_s.area::float8 - q.numbers[1]) * q.factor[1])
                                * ((_s.area::float8 - q.numbers[1]) * q.factor[1]))
                            + (((_s.rooms::float8 - q.numbers[2]) * q.factor[2])
                                * ((_s.rooms::float8 - q.numbers[2]) * q.factor[2]))
                            + (CASE WHEN _s.town::text COLLATE "C" IS DISTINCT FROM q.labels[1] THEN '1'::float8 ELSE 0 END
                                * CASE WHEN _s.town::text COLLATE "C" IS DISTINCT FROM q.labels[1] THEN '1'::float8 ELSE 0 END))
                        FROM "public"."homes" _s
                        WHERE _s.id OPERATOR(pg_catalog.=) r.key::bigint AND _s.id IS NOT NULL
                            AND abs(_s.area::float8) <= '1e100'
                            AND abs(_s.rooms::float8) <= '1e100' OFFSET 0) fine (measure)
                    WHERE r.key NOT IN (SELECT unnest(changed))
                    UNION ALL SELECT unnest(keys), unnest(measures)
                    ORDER BY 2 LIMIT wanted + 24) best (key, measure);
                reach := least(reach, measures[wanted] * (1 + '9.5367431640625e-07'::float8) + '1e-18'::float8);
            END IF;
            bound := knn._as_euclidean(reach, false, '0'::float8) * sketcher.stretch + slack;
            taken := due;
        END LOOP;
        IF reach < 'Infinity' THEN
            rounds := rounds + 1;
            stride := least(stride * 4, 4096);
        END IF;
    END LOOP;

    -- Keep the ties with the last one wanted. If they fill the list, there may be more of them.
    -- Nor has a graph shown all that there is, if too many of its rows have changed.
    due := coalesce(width_bucket(CASE
        WHEN true THEN bound
        WHEN reach < '1e+19'::float8 THEN reach * (1 + '9.5367431640625e-07'::float8) + '1e-18'::float8
        ELSE 'Infinity' END, measures), 0);
    IF due = wanted + 24 OR rough AND reach = 'Infinity' THEN
        reach := -1;
    END IF;
    keys := keys[:due];
    IF keys IS NULL THEN  -- Unless a refresh has just emptied this side.
        keys := CASE WHEN EXISTS (SELECT FROM knn_store.m000000000000_cells_a) THEN '{}'::bigint[] END;
    END IF;
EXCEPTION WHEN undefined_object OR invalid_schema_name THEN
    keys := NULL;  -- pgvector has moved, and the graph cannot be named until this code is written again.
END $body$;

-- What the walk would propose if the table held only the rows that the caller sees. So nothing that this returns
-- depends on a hidden row, but for which rows a graph misses. It runs as the caller, but shows nobody its ticket, its
-- plans or the keys that it drops.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_walk_visible(ticket bytea, asked text, path text, OUT keys bigint[],
    OUT reach float8)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET client_min_messages = error SET array_nulls = on
SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_hashjoin = off SET enable_mergejoin = off AS $body$
#variable_conflict use_variable
DECLARE
    question knn._question := asked::knn._question;
    labels text[] := question.labels;
    root bigint := CASE WHEN false THEN knn._root(labels) ELSE 0 END;
    tried float8 := least(knn._enough(question.wanted, question.sparsity), 1000.0 * question.wanted);
    walked boolean;
    offered record;
    own record;
    candidates bigint[];
    visible bigint[];
BEGIN
    LOOP
        -- Where few are visible, it is quicker to start from those. The dearer a walk, the sooner that is.
        candidates := question.among;
        walked := candidates IS NULL AND tried < CASE WHEN false AND NOT false
            THEN greatest(knn._enough(question.wanted, 4), question.depth + 1) ELSE 20000 + 8.0 * question.wanted END;
        IF walked THEN
            BEGIN
                offered := knn_store.m000000000000_walk(question.point, ticket, root, NULL::bigint[], tried::integer,
                    question.radius, question.depth > 0);
                IF offered.keys IS NULL THEN
                    RETURN;
                END IF;
                candidates := offered.keys || offered.pending;
            EXCEPTION WHEN data_exception THEN
                walked := false;  -- Whether a hidden row makes a sum overflow is no business of the caller's.
            END;
        END IF;

        -- Policies may call functions that rely on the caller's search_path. All that touches a key here is qualified.
        IF candidates IS NULL THEN
            PERFORM set_config('enable_seqscan', 'on', true), set_config('search_path', path, true);
            visible := ARRAY(SELECT _s.id::bigint FROM "public"."homes" _s
                WHERE _s.id IS NOT NULL AND (NOT false OR NULL::text[] = labels));
        ELSE
            PERFORM set_config('search_path', path, true);
            visible := ARRAY(SELECT _f.* FROM   LATERAL (
                SELECT _s.id::bigint FROM "public"."homes" _s WHERE _s.id OPERATOR(pg_catalog.=) ANY (candidates::bigint[]) OFFSET 0) _f);
        END IF;
        PERFORM pg_catalog.set_config('search_path'::pg_catalog.text, 'pg_catalog, pg_temp'::pg_catalog.text, true);
        PERFORM set_config('client_min_messages', 'error', true), set_config('enable_seqscan', 'off', true);

        IF walked AND tried = question.wanted THEN
            -- As is usual within a tenant's own group.
            IF offered.keys <@ visible AND offered.reach >= 0 AND NOT offered.keys && offered.pending THEN
                keys := ARRAY(SELECT DISTINCT unnest(visible) ORDER BY 1);
                reach := offered.reach;
                RETURN;
            END IF;
        END IF;
        own := knn_store.m000000000000_walk(question.point, ticket, root, visible, question.wanted, question.radius, false);
        EXIT WHEN NOT walked OR own.keys IS NULL;
        EXIT WHEN offered.reach >= 0 AND own.reach <= offered.reach;
        tried := tried * least(8, greatest(2, 2.0 * question.wanted / (cardinality(own.keys) + 1)));
    END LOOP;
    IF own.keys IS NOT NULL THEN
        keys := ARRAY(SELECT unnest(own.keys) UNION (SELECT unnest(own.pending) INTERSECT SELECT unnest(visible))
            ORDER BY 1);
        reach := own.reach;
    END IF;
END $body$;

-- Of these keys, those that the caller sees in the table.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_spelled(given text[]) RETURNS text[]
LANGUAGE plpgsql STABLE STRICT AS $body$
#variable_conflict use_variable
DECLARE
    keys bigint[];
BEGIN
    keys := knn._typed(CASE WHEN false THEN knn._composite(given, '{id}'::text[], '{}'::regtype[]) ELSE given END,
        keys, 'A key', 'id');
    RETURN ARRAY(SELECT _f.* FROM   LATERAL (
        SELECT _s.id::text FROM "public"."homes" _s WHERE _s.id OPERATOR(pg_catalog.=) ANY (keys::bigint[]) OFFSET 0) _f);
END $body$;

CREATE OR REPLACE FUNCTION knn_store.m000000000000_labels(query jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $body$
#variable_conflict use_variable
BEGIN
    IF (jsonb_typeof(query) = 'object' AND query ?& '{}'::text[]) IS NOT TRUE THEN
        PERFORM knn._predicate('"public"."homes"', knn._same('{}'::text[], query));  -- It says what is wrong.
    END IF;
    IF NOT true THEN
        query := knn._canonicalize_query(query, '{}'::text[], '{}'::regtype[]);
    END IF;
    BEGIN
        RETURN (SELECT NULL::text[] FROM jsonb_to_record(query) _s (none text));
    EXCEPTION WHEN data_exception THEN
        PERFORM knn._predicate('"public"."homes"', knn._same('{}'::text[], query));
        RAISE;
    END;
END $body$;

-- The additive model's outputs for these rows, one row of the array for each.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_scores(effects knn._shapes, keys text[]) RETURNS float8[]
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_hashjoin = off SET enable_mergejoin = off AS $body$
#variable_conflict use_variable
BEGIN
    RETURN ARRAY(
        SELECT _f.scores FROM unnest(keys) WITH ORDINALITY _n (key, place), LATERAL (
            SELECT ARRAY(
                SELECT effects.intercepts[_o.shift / effects.width + 1]
                FROM (SELECT generate_series(0, cardinality(effects.levels) - 1, effects.width)) _o (shift))
            FROM "public"."homes" _s WHERE _s.id OPERATOR(pg_catalog.=) _n.key::bigint AND true LIMIT 1) _f (scores)
        ORDER BY _n.place);
END $body$;

-- The voters with their votes on the nth target, from the ranked rows. Rows that tie with the k-th come in hash order.
-- If t of them share the last r votes, they get r each and the nearer rows t each, so uniform votes stay integers.
-- With nth NULL it returns the rows that a client needs to vote, and `vote` is set only for the tied ones.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_votes(
    q knn._point, k integer, nth integer, keys text[], distances float8[], targets text[], class_weights jsonb,
    effects knn._shapes)
RETURNS SETOF knn._neighbor LANGUAGE plpgsql STABLE AS $body$
#variable_conflict use_variable
DECLARE
    voter_count integer := least(k, cardinality(keys));
    nearer_count integer;   -- How many are nearer than the k-th. NULL unless the next row ties with it.
    votes float8[];
    scores float8[];
BEGIN
    IF distances[k + 1] = distances[k] THEN
        nearer_count := array_position(distances, distances[k]) - 1;
        voter_count := nearer_count + CASE WHEN 1 > 0
            THEN least(cardinality(array_positions(distances, distances[k])), knn._max_tied_voters()) ELSE 0 END;
    END IF;
    IF nth IS NULL AND (nearer_count IS NULL OR nearer_count = voter_count) THEN
        voter_count := least(k + 0, cardinality(keys));
    END IF;
    IF effects.units <> '{}' THEN  -- With one class there is nothing to adjust.
        scores := knn_store.m000000000000_scores(effects, keys[:voter_count]);
    END IF;
    IF nth IS NULL THEN
        FOR i IN 1 .. voter_count LOOP
            RETURN NEXT (i, keys[i], distances[i], targets[i], CASE WHEN i > nearer_count THEN k - nearer_count END,
                NULL, scores[i:i])::knn._neighbor;
        END LOOP;
        RETURN;
    END IF;
    targets := targets[:voter_count];
    FOR i IN 1 .. voter_count LOOP
        votes[i] := 1;
        IF nearer_count < voter_count THEN
            votes[i] := votes[i] * (CASE WHEN i > nearer_count THEN k ELSE voter_count END - nearer_count);
        END IF;
        IF cardinality('{price}'::text[]) > 1 THEN
            targets[i] := targets[i]::jsonb ->> nth - 1;
        END IF;
    END LOOP;
    IF scores IS NOT NULL AND 'regression' = 'regression' THEN
        targets := knn._adjusted_amounts(effects, nth, knn._scores(effects, q), scores, targets);
    ELSIF scores IS NOT NULL THEN
        votes := knn._adjusted_votes(effects, nth, knn._scores(effects, q), scores, targets, votes);
    END IF;
    IF false AND class_weights IS NULL THEN
        class_weights := knn._balanced((SELECT r.recipe FROM knn._recipes r WHERE r.id = 'm000000000000'));
    END IF;
    FOR i IN 1 .. cardinality(targets) LOOP
        RETURN NEXT (i, keys[i], distances[i], targets[i],
            coalesce((class_weights -> nth - 1 -> targets[i])::float8, 1) * votes[i],
            CASE WHEN ('{t}'::boolean[])[nth] THEN targets[i]::numeric END, NULL)::knn._neighbor;
    END LOOP;
END $body$;

-- Takes what a search of the whole `population` would do. `depth` is as many rows as the graph can be asked for.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_plan(
    condition text, in_group text, allowed integer, under_policy boolean, population float8, depth float8,
    INOUT wanted float8, INOUT budget float8,
    OUT sparsity float8,    -- How many rows the index holds for each that a policy shows.
    OUT expected float8,    -- How many candidates the planner's estimate of the condition asks for.
    OUT few boolean)        -- So few rows should match that ranking them all is quicker than planning a scan.
LANGUAGE plpgsql STABLE AS $body$
#variable_conflict use_variable
DECLARE
    total constant float8 := population;
    share constant float8 := 1000 / greatest(total, 1000);
    -- Among embeddings a wrong guess would cost a second walk, or a third, so that share of the table is counted.
    samples boolean := false;
    -- For fewer matches than this, such a walk has to ask for so many more rows that it looks up thousands.
    sparse float8 := total * CASE WHEN false THEN 0.33 WHEN false THEN 0.21 ELSE 0 END;
    fewest float8;          -- Under a policy, it takes this many rows to be worth a walk.
    seen float8 := 1;       -- How many rows a policy really shows, for each that the planner expects.
    matches float8 := allowed;
    guessed boolean;
    plan record;
BEGIN
    budget := least(budget, allowed / 2);
    IF (under_policy OR in_group IS NOT NULL) AND wanted < budget THEN
        plan := knn._estimate($sql$SELECT FROM "public"."homes" _s WHERE $sql$ || coalesce(in_group, 'true'));
        seen := plan.matches;
        IF in_group IS NULL THEN
            -- The planner seldom knows whose policy it is. So count, as far as reading the rows would be quicker.
            fewest := CASE WHEN depth > 0 THEN least(sparse, total / 12) ELSE sparse END;
            IF NOT plan.reads_all THEN
                seen := ceil(greatest(fewest, 4 * sqrt(wanted * total) / (1 + 3 * 0.048)));
                seen := (SELECT CASE WHEN count(*) < seen THEN count(*) ELSE greatest(plan.matches, total / 2) END
                         FROM (SELECT FROM "public"."homes" _s LIMIT seen) _s);
            ELSIF samples AND (seen < sparse OR depth = 0) THEN
                seen := knn._sampled($sql$ "public"."homes" _s$sql$, 'true', share);
            END IF;
            budget := CASE WHEN seen < fewest THEN 0 ELSE budget END;
            sparsity := greatest(1, total / (seen + 1));
            depth := depth / sparsity;
        ELSE
            depth := 0.75 * depth * seen / (total + 1);  -- The walk asks for some to spare.
            sparse := sparse * seen / (total + 1);
            samples := samples AND seen > total / 4;
        END IF;
        population := plan.matches;
        seen := (seen + 1) / (plan.matches + 1);
        budget := least(budget, seen * knn._worth(plan.cost, plan.matches, plan.reads_all, 0.048))
            / coalesce(sparsity, 1);
        few := seen * plan.matches < 300 AND plan.cost < 3000;
    END IF;
    IF allowed IS NOT NULL THEN
        wanted := wanted * greatest(1, 1.5 * population / (allowed + 1));
    END IF;

    IF condition IS NOT NULL AND wanted < budget THEN
        condition := concat_ws(' AND ', condition, in_group);
        plan := knn._estimate($sql$SELECT FROM "public"."homes" _s WHERE $sql$ || condition);
        guessed := plan.reads_all;
        expected := knn._enough(wanted, population / (plan.matches + 1));
        IF samples AND (plan.reads_all OR plan.cost > 5000) AND expected > depth THEN
            plan.matches := knn._sampled($sql$ "public"."homes" _s$sql$, condition, share) / seen;
            guessed := false;
            expected := knn._enough(wanted, population / (plan.matches + 1));
        END IF;
        IF expected BETWEEN depth AND 2 * depth THEN  -- All that the graph can give may well be enough.
            expected := depth;
        END IF;
        few := seen * plan.matches < 300 AND plan.cost < 3000;  -- Beside a long scan, planning costs nothing.
        budget := least(budget,
            seen * knn._worth(plan.cost, plan.matches, plan.reads_all, 0.048) / coalesce(sparsity, 1));
        IF in_group IS NULL OR plan.cost < 5000 + 2 * population THEN  -- Else far more is read than the group.
            matches := least(matches, seen * plan.matches);
        END IF;
    END IF;
    IF matches < sparse THEN  -- The graph is worth asking on fewer rows than the cells are.
        budget := least(budget, depth, matches * 0 / 8000);
    END IF;
    -- Of patterns and JSON the planner only guesses. Beside a long scan, a first look costs little too.
    wanted := CASE WHEN guessed AND budget > 100 * wanted AND expected > depth
        THEN least(expected, 4 * wanted) ELSE coalesce(expected, wanted) END;
END $body$;

-- It runs as the caller, so Postgres applies their grants and policies.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_search(request knn._request) RETURNS SETOF knn._neighbor
LANGUAGE plpgsql STABLE ROWS 10 SET extra_float_digits = 1
SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_hashjoin = off SET enable_mergejoin = off AS $body$
#variable_conflict use_variable
DECLARE
    gate record;
    q knn._point;
    query jsonb := request.query;
    k integer := CASE WHEN request.radius IS NULL THEN coalesce(request.k, 5) ELSE request.k END;
    radius float8 := 'Infinity';
    voting boolean := request.task IS NOT NULL;
    own bigint;
    allowed bigint[];
    excluded bigint[];
    candidates bigint[];
    matching bigint[];   -- If known, the walk looks among these alone.
    labels text[];          -- Of the query's group.
    condition text;
    in_group text;
    setting text;
    nth integer;
    most integer;           -- How many to rank. NULL: all within the radius.
    row_limit integer;      -- As `most`, plus the rows that reveal or share a tie in a vote.
    tie_distance real;      -- Set once the row after the k-th voter ties with it. Those rows are then ranked by hash.
    is_new_tie boolean;
    found_count integer;
    wanted float8;          -- How many candidates that should take,
    budget float8;          -- and from how many on it is quicker to read the table.
    sparsity float8;        -- These three are as the plan has them.
    expected float8;
    few boolean;
    proposed record;
    reach float8;
    scanning boolean;
    sifting float8;         -- How many candidates such a walk would start with. NULL if there is to be none.
    hasty boolean;          -- A scan leaves missing values to the ranking.
    narrowed integer;       -- How many rows a scan kept. 0 if it failed, and NULL if there are none.
    keys text[];
    distances float8[];
    targets text[];
    bare knn._point;
BEGIN
    SELECT g.version, g.recipe_id, g.space, g.ticket, g.pending, g.row_count, g.class_weights, g.depth, g.key_index,
           g.open_to_policies, CASE WHEN voting THEN g.effects END AS effects
    INTO gate FROM knn_store.m000000000000_gate g;
    IF NOT FOUND OR gate.version <> request.version OR gate.recipe_id IS DISTINCT FROM 6756014083899976451 THEN
        PERFORM knn._changed('homes');
    END IF;
    most := k;
    -- Each transaction sets up every expression that it reaches, so the plainest question passes these in one step.
    IF k NOT BETWEEN 1 AND 10000 OR request.skip <> 0 OR gate.space IS NULL OR num_nonnulls(
        request.radius, request.keys, request.among, request.exclude, request.at_most, request.unlike) > 0 THEN
        IF k < 1 OR request.skip < 0 OR request.radius < 0 OR request.radius = 'NaN' OR gate.space IS NULL
           OR k::bigint + coalesce(request.skip, 0) > 10000 AND request.inner_search IS NOT TRUE THEN
            PERFORM knn._refuse('homes', k, request.skip, request.radius);
        ELSIF request.at_most <> 'null' OR request.unlike IS NOT NULL THEN
            request.k := k;
            RETURN QUERY SELECT * FROM knn._select('m000000000000', request);
            RETURN;
        ELSIF cardinality(request.keys) > 1 THEN
            request.k := k;
            RETURN QUERY SELECT * FROM knn._similar_to_many('m000000000000', request);
            RETURN;
        END IF;
        most := k + coalesce(request.skip, 0);
        IF request.radius < '3e38' THEN
            radius := greatest(request.radius, 1.4e-45)::real;
        END IF;
        IF request.among IS NOT NULL OR request.exclude IS NOT NULL THEN
            allowed := CASE WHEN false THEN knn_store.m000000000000_spelled(request.among)::bigint[]
                            ELSE knn._typed(request.among, allowed, 'A key', 'id') END;
            excluded := CASE WHEN false THEN knn_store.m000000000000_spelled(request.exclude)::bigint[]
                             ELSE knn._typed(request.exclude, excluded, 'A key', 'id') END;
        END IF;
        IF request.keys IS NOT NULL THEN
            own := (CASE WHEN false THEN knn_store.m000000000000_spelled(request.keys)::bigint[]
                         ELSE knn._typed(request.keys, allowed, 'A key', 'id') END)[1];
            -- A row outside the model can be asked about too, unless one inside has its key.
            SELECT jsonb_agg(given.*) INTO query FROM (
                SELECT _s.area,
                    _s.rooms,
                    _s.town
                FROM "public"."homes" _s WHERE _s.id OPERATOR(pg_catalog.=) own::bigint
                  AND (true OR NOT EXISTS (SELECT FROM "public"."homes" _s WHERE _s.id OPERATOR(pg_catalog.=) own::bigint AND true))
                LIMIT 2) given;
            IF jsonb_array_length(query) IS DISTINCT FROM 1 THEN
                PERFORM knn._refuse_key('"public"."homes"', 'id', request.keys[1], query IS NOT NULL);
            END IF;
            query := query -> 0;
        END IF;
    END IF;
    q := knn._point_of(gate.space, query, request.embedding, request.keys[1]);
    IF request.any_group THEN
        q.moment := q.moment + 'Infinity';
        q.exact_moment := q.exact_moment + 'Infinity';
    ELSIF false THEN
        labels := knn_store.m000000000000_labels(query);
    END IF;
    row_limit := most;
    IF voting THEN
        nth := knn._target('homes', 'regression', '{price}'::text[], request.task, request.target);
        -- Candidates are complete up to the last row's distance, so a tie shows without asking the index for more.
        row_limit := most + 1;
        most := most + 0;
    END IF;

    wanted := coalesce(most + least(coalesce(cardinality(excluded), 0), 100) + num_nonnulls(own), 1000);
    budget := CASE
        WHEN knn._writing_unseen('m000000000000') THEN 0
        WHEN gate.open_to_policies THEN CASE WHEN request.any_group THEN 0 ELSE 'Infinity'::float8 END
        WHEN cardinality(gate.pending) <= 50000 AND array_position(gate.pending, NULL) IS NULL
        THEN greatest(gate.row_count / 8, 4000) ELSE 0 END;
    IF false AND false THEN
        request.bounded := nullif(q.moment < 'Infinity', false);
    END IF;
    IF request.filter IS NOT NULL OR allowed IS NOT NULL OR gate.open_to_policies OR request.bounded THEN
        gate.depth := CASE WHEN request.radius IS NULL THEN coalesce(gate.depth, 0) ELSE 0 END;
        IF gate.open_to_policies THEN
            gate.row_count := knn._tuples('"public"."homes"'::regclass);
            budget := least(budget, greatest(gate.row_count / 8, 4000));
        END IF;
        -- Within a group a policy seldom hides much, so that alone needs no plan.
        IF request.filter IS NOT NULL OR allowed IS NOT NULL OR labels IS NULL OR request.bounded THEN
            condition := nullif(concat_ws(' AND ',
                CASE WHEN request.filter IS NOT NULL THEN knn._predicate('"public"."homes"', request.filter) END,
                CASE WHEN request.bounded THEN knn._sql_until((gate.space).before, q.moment, q.exact_moment) END),
                '');
            IF labels IS NOT NULL THEN
                in_group := knn._predicate('"public"."homes"', knn._same('{}'::text[], query));
            END IF;
            sifting := CASE WHEN false AND wanted <= budget THEN wanted END;
            proposed := knn_store.m000000000000_plan(condition, in_group, cardinality(allowed), gate.open_to_policies, gate.row_count,
                gate.depth, wanted, budget);
            wanted := proposed.wanted;
            budget := proposed.budget;
            sparsity := proposed.sparsity;
            expected := proposed.expected;
            few := proposed.few;
        END IF;
    END IF;

    LOOP
        scanning := wanted > budget;
        -- Most rows come before most queries, so where walks are cheap that is planned for only if need be.
        IF false THEN
            IF q.moment < 'Infinity' AND request.bounded IS NULL
               AND (scanning OR wanted > greatest(1000, 10 * most)) THEN
                request.bounded := true;
                RETURN QUERY SELECT * FROM knn_store.m000000000000_search(request);
                RETURN;
            END IF;
        END IF;
        -- Long vectors are dear to read, so the sketches of the rows that match choose among those first.
        IF false THEN
            IF scanning AND sifting IS NOT NULL AND few IS NOT TRUE AND coalesce(cardinality(allowed) >= 300, true) THEN
                matching := knn._matching(concat_ws(' AND ',
                    $sql$SELECT _s.id::bigint FROM "public"."homes" _s WHERE _s.id IS NOT NULL AND true$sql$, condition, in_group,
                    CASE WHEN allowed IS NOT NULL THEN $sql$ _s.id OPERATOR(pg_catalog.=) ANY ($1::bigint[])$sql$ END), allowed, matching);
                wanted := sifting;
                budget := greatest(wanted, cardinality(matching) / 4);
                scanning := false;
                sifting := NULL;
            END IF;
        END IF;
        IF scanning THEN
            NULL;
        ELSIF gate.open_to_policies THEN
            setting := current_setting('knn.question', true);
            bare := q;  -- As text, the shapes would take longer than the walk.
            SELECT NULL, NULL, NULL, NULL INTO bare.knots, bare.levels, bare.slopes, bare.slots;
            PERFORM set_config('knn.question',
                ROW(bare, labels, wanted::integer, radius, gate.depth, sparsity, matching)::text, true);
            SELECT v.keys, v.reach INTO candidates, reach FROM knn_store.m000000000000_visible v;
            PERFORM set_config('knn.question', setting, true);
            scanning := candidates IS NULL;
        ELSE
            proposed := knn_store.m000000000000_walk(q, gate.ticket,
                CASE WHEN NOT false THEN 0 WHEN labels IS NOT NULL THEN knn._root(labels) END,
                matching, wanted::integer, radius, request.radius IS NULL);
            scanning := proposed.keys IS NULL;
            candidates := proposed.keys || gate.pending;
            reach := proposed.reach;
        END IF;
        -- If the tied rows overflow the largest walk, ranking that part of them is wasted.
        IF scanning OR tie_distance IS NOT NULL AND reach < 0 AND wanted >= budget THEN
            scanning := true;
            candidates := allowed;
            hasty := coalesce(hasty, 0 = 0 AND request.radius IS NULL);
            IF labels IS NOT NULL THEN  -- Written so that an index on the group's columns can serve.
                condition := concat_ws(' AND ', condition, knn._predicate('"public"."homes"', knn._same('{}'::text[], query)));
            END IF;
        ELSIF allowed IS NOT NULL THEN
            candidates := ARRAY(SELECT unnest(candidates) INTERSECT SELECT unnest(allowed));
        END IF;

        IF condition IS NOT NULL OR candidates IS NULL
           OR false AND cardinality(candidates) > coalesce(2 * most, 0) + 8 THEN
            -- As one dear test, that of a row's values comes after the filter's.
            candidates := knn._narrow(
                $sql$ _s.id$sql$, $sql$ "public"."homes" _s$sql$,
                $sql$  $sql$,
                $sql$ _s.id OPERATOR(pg_catalog.=) ANY ((SELECT $1)::bigint[])$sql$,
                $sql$
                    SELECT _s.id, _s.id, sqrt((((_s.area::float8 - q.numbers[1]) * q.factor[1])
                            * ((_s.area::float8 - q.numbers[1]) * q.factor[1]))
                        + (((_s.rooms::float8 - q.numbers[2]) * q.factor[2])
                            * ((_s.rooms::float8 - q.numbers[2]) * q.factor[2]))
                        + (CASE WHEN _s.town::text COLLATE "C" IS DISTINCT FROM q.labels[1] THEN '1'::float8 ELSE 0 END
                            * CASE WHEN _s.town::text COLLATE "C" IS DISTINCT FROM q.labels[1] THEN '1'::float8 ELSE 0 END)), _s.id::bigint
                    FROM (SELECT ($2).*) q, "public"."homes" _s
                    WHERE true AND (($9 OR _s.id IS NOT NULL
                        AND abs(_s.area::float8) <= '1e100'
                        AND abs(_s.rooms::float8) <= '1e100') AND true) IS TRUE
                      AND (NOT $3 OR abs(_s.price::float8) <= '1e100') AND ($8 IS NULL OR NULL::text[] = $8)
                $sql$,
                condition || $sql$ AND true$sql$,  -- A row outside the model may have the key of one inside.
                few, coalesce(candidates, '{}'), candidates IS NOT NULL, q, voting,
                row_limit + coalesce(cardinality(excluded), 0) + 1, radius, 0, '9.5367431640625e-07'::float8, '1e-18'::float8,
                labels, hasty AND scanning, tie_distance);
            narrowed := CASE WHEN scanning THEN cardinality(candidates) END;
        END IF;
        IF excluded IS NOT NULL THEN
            candidates := ARRAY(SELECT unnest(candidates) EXCEPT SELECT unnest(excluded));
        END IF;
        candidates := array_remove(candidates, own);

        -- The one rule that ranks: the float64 distance between the table's values, rounded to float32, then the key.
        LOOP
            SELECT array_agg(best.key), array_agg(best.distance), array_agg(best.target) INTO keys, distances, targets
            FROM (
                SELECT _f.key, _f.distance, _f.target FROM   LATERAL (
                    SELECT _s.id::text, knn._rounded(sqrt((((_s.area::float8 - q.numbers[1]) * q.factor[1])
                            * ((_s.area::float8 - q.numbers[1]) * q.factor[1]))
                        + (((_s.rooms::float8 - q.numbers[2]) * q.factor[2])
                            * ((_s.rooms::float8 - q.numbers[2]) * q.factor[2]))
                        + (CASE WHEN _s.town::text COLLATE "C" IS DISTINCT FROM q.labels[1] THEN '1'::float8 ELSE 0 END
                            * CASE WHEN _s.town::text COLLATE "C" IS DISTINCT FROM q.labels[1] THEN '1'::float8 ELSE 0 END))),
                        CASE WHEN abs(_s.price::float8) <= '1e100' THEN _s.price::text END, _s.id, CASE WHEN tie_distance IS NOT NULL THEN _s.id::bigint END
                    FROM "public"."homes" _s
                    WHERE _s.id OPERATOR(pg_catalog.=) ANY (candidates::bigint[]) AND _s.id IS NOT NULL
                        AND abs(_s.area::float8) <= '1e100'
                        AND abs(_s.rooms::float8) <= '1e100' AND true
                      AND (NOT voting OR abs(_s.price::float8) <= '1e100') AND (NOT false OR labels IS NULL OR NULL::text[] = labels)
                    OFFSET 0) _f (key, distance, target, sorted, stored)
                ORDER BY _f.distance, CASE WHEN _f.distance = tie_distance THEN knn._tie_hash(_f.stored) END, _f.sorted
                LIMIT row_limit
            ) best
            WHERE best.distance <= radius;
            distances := knn._unrounded(distances);
            is_new_tie := voting AND distances[k + 1] = distances[k];
            EXIT WHEN is_new_tie IS NOT TRUE;
            is_new_tie := tie_distance IS DISTINCT FROM knn._rounded(distances[k]) AND 1 > 0;
            EXIT WHEN NOT is_new_tie;
            tie_distance := knn._rounded(distances[k]);
            row_limit := k + knn._max_tied_voters();
            -- Rank again at once only if these candidates include all the tied rows.
            EXIT WHEN CASE WHEN scanning THEN narrowed IS NOT NULL ELSE distances[k] > reach END;
        END LOOP;

        IF scanning THEN
            CONTINUE WHEN is_new_tie AND narrowed IS NOT NULL;  -- The scan kept too few of the tied rows.
            EXIT WHEN NOT hasty OR distances[row_limit] IS NOT NULL OR narrowed IS NULL
                OR narrowed BETWEEN 1 AND row_limit;
            hasty := false;
            CONTINUE;
        END IF;
        EXIT WHEN coalesce(distances[most], radius) <= reach;
        -- With enough rows in hand, one search out to the last of them settles it.
        radius := greatest(coalesce(distances[most], radius), 1.4e-45::real);
        found_count := least(coalesce(cardinality(keys), 0), most);
        wanted := CASE WHEN distances[most] IS NOT NULL AND wanted < budget THEN budget
                       -- At the rate so far, more would be needed than are worth trying.
                       WHEN wanted * (most + 1) / (found_count + 1) > budget THEN budget + 1
                       WHEN keys IS NULL AND expected > 8 * wanted
                       THEN least(expected, greatest(budget / 10, 8 * wanted))
                       ELSE wanted * least(8, 2.0 * (most + 1) / (found_count + 1)) END;
    END LOOP;

    IF NOT true THEN  -- Looking further would take another scan.
        PERFORM knn._refuse_key('"public"."homes"', 'id', _f.key, true) FROM unnest(keys) _f (key)
        GROUP BY _f.key HAVING count(*) > 1;
    -- An index that is gone or partitioned has no file. One that was loosened shows only after the next merge, so
    -- logged keys are checked too. Of long lists, looking the keys up is quicker than comparing each pair.
    ELSIF pg_relation_filenode(gate.key_index) IS NULL OR NOT gate.open_to_policies
          AND (cardinality(keys)::bigint * cardinality(gate.pending) > 1e5 OR keys && gate.pending::text[]) IS NOT FALSE
    THEN
        candidates := keys;
        PERFORM knn._refuse_key('"public"."homes"', 'id', _f.key, true) FROM   LATERAL (
            SELECT min(_s.id::text) FROM "public"."homes" _s WHERE _s.id OPERATOR(pg_catalog.=) ANY (candidates::bigint[]) AND true
            GROUP BY _s.id HAVING count(*) > 1) _f (key);
    END IF;
    IF keys IS NULL THEN
        PERFORM knn._check_snapshot('"public"."homes"');
    ELSIF voting THEN
        RETURN QUERY SELECT * FROM knn_store.m000000000000_votes(q, k, nth, keys, distances, targets, gate.class_weights, gate.effects);
    ELSE
        FOR i IN coalesce(request.skip, 0) + 1 .. cardinality(keys) LOOP
            RETURN NEXT (i, keys[i], distances[i], targets[i], NULL, NULL, NULL)::knn._neighbor;
        END LOOP;
    END IF;
END $body$;

-- What has changed since it last looked. `merge_id` is NULL if changes cannot be followed, or not by this caller.
-- `keys` is NULL if it must read everything again.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_changes(
    seen_number bigint, seen_id uuid, seen_digest bytea, OUT version text, OUT stamp text, OUT merge_number bigint,
    OUT merge_id text, OUT digest bytea, OUT pending bigint[], OUT keys bigint[])
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_hashjoin = off SET enable_mergejoin = off AS $body$
BEGIN
    SELECT g.version, g.members, g.merge_number, g.merge_id, g.digest, g.all_pending
    INTO version, stamp, merge_number, merge_id, digest, pending FROM knn_store.m000000000000_gate g;
    IF array_position(pending, NULL) IS NOT NULL OR NOT true THEN
        merge_id := NULL;
        pending := NULL;
    ELSIF merge_id = seen_id::text THEN
        keys := CASE WHEN digest = seen_digest THEN '{}' ELSE pending END;
    ELSIF merge_id IS NOT NULL AND seen_number >= 0 THEN
        IF EXISTS (SELECT FROM knn_store.m000000000000_merges m WHERE m.number = seen_number AND m.id = seen_id) THEN
            keys := pending || ARRAY(SELECT unnest(m.keys) FROM knn_store.m000000000000_merges m WHERE m.number > seen_number);
        END IF;
    END IF;
    -- A file that this transaction made can be truncated again without a trace, so no stamp of it is ever repeated.
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        IF EXISTS (SELECT FROM knn._family(to_regclass('"public"."homes"')) member, pg_catalog.pg_class c
                   WHERE c.oid = member AND age(c.xmin) BETWEEN -1e8 AND 0) THEN
            stamp := gen_random_uuid();
        END IF;
    END IF;
END $body$;

-- The class map of the rows that the caller sees and that can vote.
-- Its witnesses are the smallest and the largest key, so that a delete in key order leaves one until the end.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_scan_classes(sized boolean) RETURNS jsonb
LANGUAGE plpgsql STABLE SET enable_seqscan = on SET enable_bitmapscan = on SET extra_float_digits = 1 AS $body$
#variable_conflict use_variable
BEGIN
    RETURN (
        SELECT knn._build_class_map(jsonb_agg(jsonb_build_array(_c.labels, _c.first_key, _c.last_key)))
        FROM (
            SELECT ARRAY[(CASE WHEN abs(_s.price::float8) <= '1e100' THEN _s.price::text END) COLLATE "C"]::text[], min(_s.id::bigint), max(_s.id::bigint)
            FROM (SELECT sized) q (sized), "public"."homes" _s WHERE _s.id IS NOT NULL
                AND abs(_s.area::float8) <= '1e100'
                AND abs(_s.rooms::float8) <= '1e100' AND abs(_s.price::float8) <= '1e100'
            GROUP BY 1) _c (labels, first_key, last_key));
END $body$;

-- Verifies the witnesses of `class_map`, and adds the classes of the rows with `keys`.
-- A class that has no witness left gets an empty array: only a scan can tell whether it still has rows.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_update_classes(sized boolean, class_map jsonb, keys bigint[]) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET extra_float_digits = 1
SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_hashjoin = off SET enable_mergejoin = off AS $body$
#variable_conflict use_variable
BEGIN
    keys := keys || ARRAY(SELECT jsonb_path_query(class_map, 'strict $.*[*]') #>> '{}')::bigint[];
    RETURN (SELECT coalesce(jsonb_object_agg(_c.name, '[]'::jsonb), '{}') FROM jsonb_object_keys(class_map) _c (name))
        || (SELECT knn._build_class_map(jsonb_agg(jsonb_build_array(_c.labels, _c.first_key, _c.last_key)))
            FROM (
                SELECT _r.labels, min(_r.key), max(_r.key)
                FROM (SELECT sized) q (sized),   LATERAL (
                    SELECT ARRAY[(CASE WHEN abs(_s.price::float8) <= '1e100' THEN _s.price::text END) COLLATE "C"]::text[], _s.id::bigint FROM "public"."homes" _s
                    WHERE _s.id OPERATOR(pg_catalog.=) ANY (keys::bigint[]) AND _s.id IS NOT NULL
                        AND abs(_s.area::float8) <= '1e100'
                        AND abs(_s.rooms::float8) <= '1e100' AND abs(_s.price::float8) <= '1e100' OFFSET 0) _r (labels, key)
                GROUP BY 1) _c (labels, first_key, last_key));
END $body$;

-- For each target, an array of the labels of the rows that the caller sees and that can vote. NULL if there is none.
CREATE OR REPLACE FUNCTION knn_store.m000000000000_list_classes() RETURNS jsonb
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
    SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_hashjoin = off SET enable_mergejoin = off AS $body$
DECLARE
    sized boolean;
    class_map jsonb;
    pending bigint[];
BEGIN
    SELECT (g.space).sized, g.classes, g.pending INTO sized, class_map, pending FROM knn_store.m000000000000_gate g;
    class_map := CASE WHEN cardinality(pending) <= 50000 AND array_position(pending, NULL) IS NULL
        THEN knn_store.m000000000000_update_classes(sized, class_map, pending) END;
    IF knn._needs_class_scan(class_map) THEN
        class_map := knn_store.m000000000000_scan_classes(sized);
    END IF;
    RETURN knn._list_labels(class_map);
END $body$;
