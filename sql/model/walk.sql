-- Propose candidates from the index.

CREATE OR REPLACE FUNCTION knn._template_walk() RETURNS text IMMUTABLE RETURN $template$
-- About `wanted` keys. Among them and the log's is every row that lies within `reach` of the point.
-- They are of the group that begins at `root`, of any if that is NULL, or from `among`. A role under row-level security
-- has its own ticket, which also opens the log, as `pending`. `roughly`: a graph may serve, and that is only likely.
-- NULL keys: the index cannot be used.
CREATE OR REPLACE FUNCTION {m}_walk(
    q knn._point, ticket bytea, root bigint, among {stored_type}[], wanted integer, radius float8, roughly boolean,
    OUT keys {stored_type}[], OUT reach float8, OUT pending {stored_type}[])
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $body$
#variable_conflict use_variable
DECLARE
    head record;
    changed {stored_type}[];    -- The keys in the log.
    sketcher knn._sketcher;
    probe knn._{sketch};
    rounding constant float8 := greatest(1e-5, 2::float8 ^ -22 * {dims});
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
    INTO head FROM {m}_fit fit, {m}_state state
    WHERE fit.id = {fit_id} AND ticket IN (knn._ticket(state.secret), knn._ticket(state.policy_secret));
    IF NOT FOUND THEN
        RETURN;
    ELSIF NOT {faithful} OR head.for_policy THEN
        SELECT ARRAY(SELECT entry.key FROM {pending} entry LIMIT 50001) INTO changed FROM {m}_state state;
        IF array_position(changed, NULL) IS NOT NULL OR cardinality(changed) > 50000 OR NOT {faithful} AND NOT EXISTS (
            SELECT FROM pg_class WHERE oid = to_regclass({source_name}) AND has_table_privilege(oid, 'SELECT')
              AND NOT row_security_active(oid) AND pg_get_userbyid(relowner) IN (current_user, {table_owner})) THEN
            RETURN;
        END IF;
        pending := CASE WHEN head.for_policy THEN changed END;
    END IF;
    sketcher := head.sketcher;
    probe := knn._sketch(sketcher, head.basis, q.numbers, CASE WHEN NOT {learned} THEN q.labels END, q.tags,
        q.components)::knn._{sketch};
    IF {learned} AND NOT {faithful} AND q.levels IS NULL THEN
        SELECT (space).knots, (space).levels, (space).slopes, (space).slots INTO q.knots, q.levels, q.slopes, q.slots
        FROM {m}_fit;
    END IF;
    slack := sketcher.floor
        + sketcher.per_length * knn._length(probe::knn._vector) * CASE WHEN {p} = 1 THEN sqrt({dims}) ELSE 1 END;
    IF head.graph IS NOT NULL THEN
        graph := knn._effort(head.graph, wanted, root);
        -- To tell a row's group takes the table, which is at hand only where the sketches need it.
        effort := CASE WHEN roughly AND radius = 'Infinity' AND NOT ({faithful} AND root <> 0 IS TRUE)
                       THEN graph.effort END;
    END IF;
    reach := radius;
    bound := knn._as_euclidean(reach, {cosine}, {diameter}) * sketcher.stretch + slack;

    LOOP
        due := width_bucket(bound, floors);
        EXIT WHEN due = 0;
        IF {p} > 2 THEN
            edge := least(reach * 1.000001 + slack, 1e16);
            low := ARRAY(SELECT unnest(probe::real[]) - edge)::knn._vector;
            high := ARRAY(SELECT unnest(probe::real[]) + edge)::knn._vector;
            edge := (2.001 * edge + slack) * {dims};
        ELSIF {p} NOT IN (1, 2) THEN
            edge := reach * sketcher.stretch_l1 + slack * {dims};
        END IF;
        IF among IS NOT NULL THEN
            -- The sketch of a key in the log may be that of a hidden row, which had the key before.
            SELECT array_agg(r.key) AS keys, array_agg(r.gap) AS gaps INTO near FROM (
                SELECT r.key, {distance}(r.{sketch}, probe) FROM {m}_rows_{side} r
                WHERE r.key = ANY (among) AND r.key NOT IN (SELECT unnest(changed))
                ORDER BY 2 LIMIT CASE WHEN {faithful} THEN wanted + 24 END) r (key, gap);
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
                SELECT r.key, {distance}(r.{sketch}::{graph_type}, probe) FROM {m}_rows_{side} r
                WHERE knn._dims(r.{sketch}) = {dims} ORDER BY 2 LIMIT effort) r (key, gap);
            PERFORM set_config('hnsw.ef_search', setting, true),
                set_config('hnsw.iterative_scan', iterative_scan, true);
            effort := NULL;
            IF root <> 0 AND near.whole THEN
                SELECT array_agg(r.key ORDER BY r.place) AS keys, array_agg(r.gap ORDER BY r.place) AS gaps,
                       count(*) FILTER (WHERE r.place <= graph.depth) >= wanted AS whole
                INTO near FROM unnest(near.keys, near.gaps) WITH ORDINALITY r (key, gap, place), LATERAL (
                    SELECT FROM {source} _s WHERE {is_found} AND {group} = root LIMIT 1) _f;
            END IF;
            -- With rows that are dead, unreachable or of other groups the recall is unknown, so use the cells.
            CONTINUE WHEN NOT near.whole;
            floors := '{}';
            rough := true;
        ELSIF (CASE WHEN root IS NULL THEN true WHEN due > 64 AND rounds > 2 AND NOT {grouped} THEN
            due * 200.0 * (52 + pg_column_size(probe)) > 0.45 * pg_relation_size('{m}_rows_{side}') END) THEN
            -- Where the cells rule out little, it is quicker to read every sketch in the order that they lie in.
            PERFORM set_config('enable_seqscan', 'on', true);
            SELECT array_agg(r.key) AS keys, array_agg(r.gap) AS gaps INTO near FROM (
                SELECT r.key, {distance}(r.{sketch}, probe) FROM {m}_rows_{side} r
                WHERE {distance}(r.{sketch}, probe) <= bound AND {screen}
                ORDER BY 2 LIMIT CASE WHEN {faithful} THEN wanted + 24 END) r (key, gap);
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
                            CASE WHEN {p} = 1 THEN {distance}(c.centre, probe) ELSE c.distance END * (1 - rounding)
                                - c.radius * (1 + rounding),
                            (c.distance * c.distance * (1 - 3 * rounding) - c.radius * c.radius * rounding
                                - nearest.square) / (2 * knn._l2(c.centre, nearest.centre) + 1e-18))
                        FROM (SELECT unnest(queue[:opened]), unnest(floors[:opened])) above (id, floor),
                        LATERAL (SELECT c.{sketch}, knn._l2(c.{sketch}, probe) ^ 2 FROM {m}_cells_{side} c
                                 WHERE c.parent = above.id ORDER BY knn._l2(c.{sketch}, probe) LIMIT 1
                                ) nearest (centre, square),
                        LATERAL (SELECT c.id, c.capacity, c.radius, c.{sketch}, knn._l2(c.{sketch}, probe)
                                 FROM {m}_cells_{side} c WHERE c.parent = above.id OFFSET 0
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
                SELECT r.key, {distance}(r.{sketch}, probe) FROM {m}_rows_{side} r
                WHERE r.cell = ANY (leaves) AND {distance}(r.{sketch}, probe) <= bound AND {screen}
                ORDER BY 2 LIMIT CASE WHEN {faithful} THEN wanted + 24 END) r (key, gap);
        END IF;

        -- The likeliest first: they tighten the bound, which may spare measuring the rest.
        taken := 0;
        LOOP
            due := least(coalesce(width_bucket(bound, near.gaps), 0), 8 * taken + wanted + 24);
            EXIT WHEN due <= taken;
            IF {faithful} THEN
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
                    knn._from_euclidean((measures[wanted] + slack) * sketcher.stretch, {cosine}, {diameter}));
            ELSE
                -- These sketches lose too much to rank by, so the rows are measured in the table. Not those that
                -- changed since: a ticket opens only what the index held.
                SELECT array_agg(best.key), array_agg(best.measure) INTO keys, measures FROM (
                    SELECT r.key, fine.measure FROM (SELECT unnest(near.keys[taken + 1 : due])) r (key), LATERAL (
                        SELECT {rough}
                        FROM {source} _s{rough_lookups}
                        WHERE {is_found} AND {indexed} OFFSET 0) fine (measure)
                    WHERE r.key NOT IN (SELECT unnest(changed))
                    UNION ALL SELECT unnest(keys), unnest(measures)
                    ORDER BY 2 LIMIT wanted + 24) best (key, measure);
                reach := least(reach, measures[wanted] * (1 + {rough_share}) + {rough_error});
            END IF;
            bound := knn._as_euclidean(reach, {cosine}, {diameter}) * sketcher.stretch + slack;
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
        WHEN {faithful} THEN bound
        WHEN reach < {rough_overflow} THEN reach * (1 + {rough_share}) + {rough_error}
        ELSE 'Infinity' END, measures), 0);
    IF due = wanted + 24 OR rough AND reach = 'Infinity' THEN
        reach := -1;
    END IF;
    keys := keys[:due];
    IF keys IS NULL THEN  -- Unless a refresh has just emptied this side.
        keys := CASE WHEN EXISTS (SELECT FROM {m}_cells_{side}) THEN '{}'::{stored_type}[] END;
    END IF;
EXCEPTION WHEN undefined_object OR invalid_schema_name THEN
    keys := NULL;  -- pgvector has moved, and the graph cannot be named until this code is written again.
END $body$;
$template$;
