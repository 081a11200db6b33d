-- Put rows into their cells.

CREATE OR REPLACE FUNCTION knn._template_place() RETURNS text IMMUTABLE RETURN $template$
-- Index these rows anew. Returns by how many rows the index grew.
CREATE OR REPLACE FUNCTION {m}_place(keys {stored_type}[]) RETURNS bigint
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
    INTO q FROM {m}_fit fit;
    SELECT q.basis, (q.sketcher).centre, (q.sketcher).factor, (q.sketcher).origin INTO basis, centre, factor, origin;
    WITH gone AS (DELETE FROM {m}_rows_{side} r WHERE r.key = ANY (keys) RETURNING r.cell)
    SELECT count(*), array_agg(gone.cell) INTO removed, left_cells FROM gone;
    IF {grouped} THEN  -- A new group is one leaf. With no sibling to tell it from, it needs no centre or radius.
        INSERT INTO {m}_cells_{side} (id, capacity, parent, radius, {sketch})
        SELECT (SELECT coalesce(max(c.id), 0) FROM {m}_cells_{side} c) + row_number() OVER (), 600, groups.root,
               'Infinity',
               array_fill(0::real, ARRAY[{dims}])::knn._{sketch}
        FROM (SELECT DISTINCT {group} FROM {source} _s WHERE {listed:keys} AND {indexed}) groups (root)
        WHERE NOT EXISTS (SELECT FROM {m}_cells_{side} c WHERE c.parent = groups.root);
    END IF;
    WITH RECURSIVE path (key, hash, sketch, cell, capacity, distance, radius) AS (
        SELECT {stored_key},
            {hash},
            {row_sketch}::knn._{sketch},
            {group}, 0, 0::float8, 0::float8
        FROM {source} _s
        WHERE {listed:keys} AND {key_spelled_so} AND {indexed}
        UNION ALL
        SELECT path.key, path.hash, path.sketch, c.id, c.capacity, c.distance, c.radius
        FROM path, LATERAL (
            SELECT c.id, c.capacity, {distance}(c.{sketch}, path.sketch) AS distance, c.radius FROM {m}_cells_{side} c
            WHERE c.parent = path.cell ORDER BY knn._l2(c.{sketch}, path.sketch) LIMIT 1) c
        WHERE path.capacity = 0
    ), grown AS (
        -- With room to spare, or steadily drifting rows would rewrite their cells at every merge.
        UPDATE {m}_cells_{side} c SET radius = beyond.distance * 1.02
        FROM (SELECT path.cell, max(path.distance) FROM path WHERE path.distance > path.radius GROUP BY 1)
             beyond (id, distance)
        WHERE c.id = beyond.id
    ), placed AS (
        -- Two rows may share a key for a while. If their values are the same too, one entry stands for both.
        INSERT INTO {m}_rows_{side} (cell, {sketch}, key, hash)
        SELECT DISTINCT ON (1, 3, 4) path.cell, path.sketch, path.key, path.hash FROM path WHERE path.capacity > 0
        RETURNING cell, key
    )
    -- Counting a leaf costs about as much as placing a few rows, so only a sample of them prompts it.
    SELECT count(*), array_agg(DISTINCT placed.cell) FILTER (WHERE hashtext(placed.key::text) % 64 = 0)
    INTO added, sampled FROM placed;
    IF q.graph IS NULL THEN  -- Moving a row would mean inserting it into the graph again.
        PERFORM {m}_relieve(leaf) FROM unnest(sampled) leaf;
    END IF;
    WHILE {grouped} AND left_cells IS NOT NULL LOOP  -- So that a group that is gone leaves nothing.
        WITH emptied AS (
            DELETE FROM {m}_cells_{side} c WHERE c.id = ANY (left_cells)
              AND NOT EXISTS (SELECT FROM {m}_rows_{side} r WHERE r.cell = c.id)
              AND NOT EXISTS (SELECT FROM {m}_cells_{side} child WHERE child.parent = c.id)
            RETURNING c.parent)
        SELECT array_agg(emptied.parent) INTO left_cells FROM emptied;
    END LOOP;
    RETURN added - removed;
END $body$;
$template$;
