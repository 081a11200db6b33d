-- The row trigger, which logs the keys of changed rows.

CREATE OR REPLACE FUNCTION knn._template_triggers() RETURNS text IMMUTABLE RETURN $template$
-- A key is logged before its row is written, so that a search within the same statement finds the row.
-- If other triggers or a generated key could yet change the row, it is logged again afterwards.
CREATE OR REPLACE FUNCTION {m}_record() RETURNS trigger
LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $body$
DECLARE
    source oid;
    exposed boolean;
    overruled boolean;
    lost boolean;
    old_key {stored_type};
    new_key {stored_type};
    has_backlog boolean;
    entry bigint;
BEGIN
    -- The catalog query below takes most of this function's time, so the later rows of a bulk DELETE skip it.
    -- A writer can forge the setting. The checks that protect other roles are therefore repeated here, from the
    -- catalog cache, and a key of a built-in type runs no cast of the table's owner.
    IF TG_OP = 'DELETE' AND current_setting('knn.bulk_delete_{id}', true) = 'on' THEN
        BEGIN
            source := to_regclass({source_name});
            IF (source = TG_RELID OR source = pg_partition_root(TG_RELID)) AND {old_key_is_builtin}
               AND {may_log:source} THEN
                old_key := {old_key};
            END IF;
        EXCEPTION WHEN OTHERS THEN
            NULL;
        END;
        IF old_key IS NOT NULL THEN
            entry := nextval('{m}_logged');
            INSERT INTO {m}_log (id, key) VALUES (entry, old_key);
            IF entry % 255 = 0 THEN
                BEGIN
                    PERFORM {m}_schedule_maintenance(255, false, ARRAY[old_key]);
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
        SELECT oid, CASE WHEN relrowsecurity THEN knn._is_exposed('{id}', oid) END,
               TG_WHEN = 'BEFORE' AND TG_OP <> 'DELETE' AND ({generated_key} OR EXISTS (
                   SELECT FROM pg_trigger WHERE tgrelid = TG_RELID AND tgname > 'zzzz_knn_n' AND tgtype & 3 = 3)),
               NOT {may_log:oid}
                   OR pg_get_userbyid(relowner) NOT IN (current_user, {table_owner})
                   -- An older snapshot cannot tell what has become of the table since.
                   OR xmax <> '0' AND current_setting('transaction_isolation') <> 'read committed'
                      AND age(xmax) <= age(pg_snapshot_xmin(pg_current_snapshot())::xid),
               pg_sequence_last_value('{m}_backlog') > 0
        INTO source, exposed, overruled, lost, has_backlog FROM pg_class WHERE oid = to_regclass({source_name});
        IF (source = TG_RELID OR source = pg_partition_root(TG_RELID)) IS NOT TRUE OR exposed OR overruled THEN
            IF source IS NULL OR source <> TG_RELID AND source NOT IN (SELECT pg_partition_ancestors(TG_RELID)) THEN
                -- Our table under another name, or else a stranger's: anyone can attach this function.
                IF NOT EXISTS (SELECT FROM {m}_state, unnest(seen) member
                    WHERE starts_with(member, TG_RELID || ' ')) THEN
                    RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
                END IF;
                lost := true;
            ELSIF overruled THEN
                PERFORM set_config('knn.unseen_{id}', knn._get_statement_id(), true);
                RETURN NEW;
            END IF;
            lost := lost OR exposed IS TRUE;
        END IF;
        IF TG_OP <> 'INSERT' AND NOT lost THEN
            IF TG_OP = 'UPDATE' AND record_image_eq(
                ROW({old_values}),
                ROW({new_values})
            ) THEN
                IF current_setting('transaction_isolation') <> 'read committed' THEN  -- Nor of triggers that are new.
                    PERFORM set_config('knn.unseen_{id}', 'perhaps', true) WHERE NOT knn._writing_unseen('{id}');
                END IF;
                RETURN NEW;
            END IF;
            old_key := nullif({old_key}, {new_key});
        END IF;
        new_key := CASE WHEN NOT lost THEN {new_key} END;
    EXCEPTION WHEN OTHERS THEN  -- A column was renamed, retyped or dropped. The write goes ahead regardless.
        lost := true;
    END;

    IF lost OR new_key IS NULL OR old_key IS NOT NULL THEN
        IF lost AND (NOT has_schema_privilege('knn_store', 'USAGE') OR 2 > (  -- As after a restore without grants.
            SELECT count(*) FROM pg_class WHERE relname IN ('{id}_log', '{id}_logged')
              AND has_table_privilege(oid, CASE relkind WHEN 'S' THEN 'UPDATE' ELSE 'INSERT' END))) THEN
            PERFORM setval(oid, 2 + (hashtextextended(gen_random_uuid()::text, 0) & 4611686018427387903))
            FROM pg_class WHERE relname = '{id}_lost' AND has_table_privilege(oid, 'UPDATE');
            RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
        END IF;
        INSERT INTO {m}_log (id, key)
        SELECT nextval('{m}_logged'), key FROM (VALUES (old_key), (new_key)) changed (key)
        WHERE key IS NOT NULL AND NOT lost
        UNION ALL SELECT nextval('{m}_logged'), NULL WHERE lost;
        entry := CASE WHEN FOUND THEN currval('{m}_logged') END;
    ELSE
        INSERT INTO {m}_log (id, key) VALUES (nextval('{m}_logged'), new_key) RETURNING id INTO entry;
    END IF;
    -- Both periods are odd, or regular writers could step over them for ever.
    IF entry % 15 = 0 OR exposed OR has_backlog OR pg_current_xact_id()::text::bigint % 191 = 0 THEN
        BEGIN
            IF {m}_schedule_maintenance(CASE WHEN entry % 15 = 0 THEN 15 ELSE 0 END, exposed,
                   CASE WHEN NOT lost THEN ARRAY[old_key, new_key] END) >= knn._bulk_write_rows()
               AND TG_OP = 'DELETE' AND NOT lost THEN
                PERFORM set_config('knn.bulk_delete_{id}', 'on', true);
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
$template$;
