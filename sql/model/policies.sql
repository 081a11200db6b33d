-- The index under row-level security.

CREATE OR REPLACE FUNCTION knn._template_policies() RETURNS text IMMUTABLE RETURN $template$
-- What the walk would propose if the table held only the rows that the caller sees. So nothing that this returns
-- depends on a hidden row, but for which rows a graph misses. It runs as the caller, but shows nobody its ticket, its
-- plans or the keys that it drops.
CREATE OR REPLACE FUNCTION {m}_walk_visible(ticket bytea, asked text, path text, OUT keys {stored_type}[],
    OUT reach float8)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET client_min_messages = error SET array_nulls = on
{by_index} AS $body$
#variable_conflict use_variable
DECLARE
    question knn._question := asked::knn._question;
    labels text[] := question.labels;
    root bigint := CASE WHEN {grouped} THEN knn._root(labels) ELSE 0 END;
    tried float8 := least(knn._enough(question.wanted, question.sparsity), 1000.0 * question.wanted);
    walked boolean;
    offered record;
    own record;
    candidates {stored_type}[];
    visible {stored_type}[];
BEGIN
    LOOP
        -- Where few are visible, it is quicker to start from those. The dearer a walk, the sooner that is.
        candidates := question.among;
        walked := candidates IS NULL AND tried < CASE WHEN {dear_walks} AND NOT {grouped}
            THEN greatest(knn._enough(question.wanted, 4), question.depth + 1) ELSE 20000 + 8.0 * question.wanted END;
        IF walked THEN
            BEGIN
                offered := {m}_walk(question.point, ticket, root, NULL::{stored_type}[], tried::integer,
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
            visible := ARRAY(SELECT {stored_key} FROM {source} _s
                WHERE {keyed} AND (NOT {grouped} OR {labels} = labels));
        ELSE
            PERFORM set_config('search_path', path, true);
            visible := ARRAY(SELECT _f.* FROM {each_of:candidates} LATERAL (
                SELECT {stored_key} FROM {source} _s WHERE {picked:candidates} OFFSET 0) _f);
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
        own := {m}_walk(question.point, ticket, root, visible, question.wanted, question.radius, false);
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
$template$;
