-- How a client keeps its cached rows current.

CREATE OR REPLACE FUNCTION knn._template_changes() RETURNS text IMMUTABLE RETURN $template$
-- What has changed since it last looked. `merge_id` is NULL if changes cannot be followed, or not by this caller.
-- `keys` is NULL if it must read everything again.
CREATE OR REPLACE FUNCTION {m}_changes(
    seen_number bigint, seen_id uuid, seen_digest bytea, OUT version text, OUT stamp text, OUT merge_number bigint,
    OUT merge_id text, OUT digest bytea, OUT pending {stored_type}[], OUT keys {stored_type}[])
LANGUAGE plpgsql STABLE
{by_index} AS $body$
BEGIN
    SELECT g.version, g.members, g.merge_number, g.merge_id, g.digest, g.all_pending
    INTO version, stamp, merge_number, merge_id, digest, pending FROM {m}_gate g;
    IF array_position(pending, NULL) IS NOT NULL OR NOT {followed} THEN
        merge_id := NULL;
        pending := NULL;
    ELSIF merge_id = seen_id::text THEN
        keys := CASE WHEN digest = seen_digest THEN '{}' ELSE pending END;
    ELSIF merge_id IS NOT NULL AND seen_number >= 0 THEN
        IF EXISTS (SELECT FROM {m}_merges m WHERE m.number = seen_number AND m.id = seen_id) THEN
            keys := pending || ARRAY(SELECT unnest(m.keys) FROM {m}_merges m WHERE m.number > seen_number);
        END IF;
    END IF;
    -- A file that this transaction made can be truncated again without a trace, so no stamp of it is ever repeated.
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
        IF EXISTS (SELECT FROM knn._family(to_regclass({source_name})) member, pg_catalog.pg_class c
                   WHERE c.oid = member AND age(c.xmin) BETWEEN -1e8 AND 0) THEN
            stamp := gen_random_uuid();
        END IF;
    END IF;
END $body$;
$template$;
