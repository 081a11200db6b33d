-- Filling a store's spare side and putting it to use, which Python and knn.refresh share.

-- Truncates one side of a store that serves no model yet, and drops its indexes for a fast COPY. Returns false if
-- another transaction has the tables open.
CREATE OR REPLACE FUNCTION knn._prepare_first_load(id text, side text) RETURNS boolean
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    IF NOT knn._briefly(format('TRUNCATE knn_store.%s_cells_%s, knn_store.%1$s_rows_%2$s', id, side), 0.2, NULL) THEN
        RETURN false;
    END IF;
    FOR statement IN
        SELECT CASE WHEN indisprimary THEN format('ALTER TABLE %s DROP CONSTRAINT %I', indrelid::regclass, relname)
                    ELSE format('DROP INDEX %s', indexrelid::regclass) END
        FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = knn._part(id, 'rows_' || side)
    LOOP
        EXECUTE statement;
    END LOOP;
    RETURN true;
END $$;

-- Deletes the cells and rows of one side, in batches until `deadline`. Returns whether it is empty. TRUNCATE would take
-- an ACCESS EXCLUSIVE lock, which stops a replica's replay until its readers end.
CREATE OR REPLACE FUNCTION knn._clear_side(id text, side text, deadline timestamptz) RETURNS boolean
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    cell_ids integer[];
BEGIN
    LOOP
        EXECUTE format('
            WITH deleted AS (
                DELETE FROM knn_store.%s_cells_%s
                WHERE id = ANY (ARRAY(SELECT id FROM knn_store.%1$s_cells_%2$s ORDER BY id DESC LIMIT 50)) RETURNING id)
            SELECT array_agg(id) FROM deleted', id, side) INTO cell_ids;
        EXECUTE format('DELETE FROM knn_store.%s_rows_%s WHERE cell = ANY ($1)', id, side) USING cell_ids;
        IF coalesce(cardinality(cell_ids), 0) < 50 THEN
            RETURN true;
        ELSIF clock_timestamp() > deadline THEN
            RETURN false;
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION knn._get_spare_side(layout jsonb) RETURNS text IMMUTABLE
RETURN translate(layout ->> 'side', 'ab', 'ba');

-- Claims the store and readies its spare side. `complete`: the caller will now index every row that it sees.
CREATE OR REPLACE FUNCTION knn._start_index(id text, recipe jsonb, complete boolean, OUT side text, OUT bare boolean)
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source regclass := knn._source(recipe);
    names text[] := knn._names(recipe);
    stamp knn._stamp;
BEGIN
    -- The claim comes first: whoever holds it may go on to alter the table.
    PERFORM knn._claim(id, recipe ->> 'name');
    IF knn._has_index(recipe) THEN
        EXECUTE format('LOCK %s IN ACCESS SHARE MODE', source);
    END IF;
    side := (SELECT knn._get_spare_side(layout) FROM knn._recipes r WHERE r.id = _start_index.id);
    bare := CASE WHEN side IS NULL THEN knn._prepare_first_load(id, 'a') ELSE false END;
    side := coalesce(side, 'a');
    IF NOT bare THEN  -- Whole tables: after a partial restore, rows may have no cell.
        EXECUTE format('DELETE FROM knn_store.%s_rows_%s WHERE true; DELETE FROM knn_store.%1$s_cells_%2$s WHERE true',
            id, side);
    END IF;
    stamp := knn._stamp_of(source, names, CASE WHEN knn._has_index(recipe) THEN id END);
    -- The log is emptied before the rows are read: whatever commits in between is then in both.
    EXECUTE format('DELETE FROM knn_store.%s_log WHERE true; DELETE FROM knn_store.%1$s_history WHERE true', id);
    EXECUTE format('
        WITH state AS (
            UPDATE knn_store.%s_state
            SET (secret, row_count, merge_id, last_xid, last_id, open, untidy, reached, failure)
                = (DEFAULT, DEFAULT, DEFAULT, DEFAULT, DEFAULT, DEFAULT, DEFAULT, DEFAULT, DEFAULT),
                (seen, checked, home, places, key_index, lost) = ($1, $2, $3, $4, $5,
                    (SELECT last_value FROM knn_store.%1$s_lost))
            WHERE one RETURNING merge_number, merge_id)
        INSERT INTO knn_store.%1$s_history SELECT merge_number, merge_id, ''{}'' FROM state', id)
    USING CASE WHEN knn._unwatched(source, id) IS NULL THEN stamp.members ELSE '{}' END,
        CASE WHEN complete AND NOT knn._looks_outside(recipe) AND knn._unwatched(source, id) IS NULL
               OR NOT knn._has_index(recipe)
             THEN stamp.members ELSE '{}' END,
        stamp.home, knn._get_column_numbers(source, recipe), knn._key_index(source, knn._key_names(recipe -> 'key'));
END $$;

-- Stores a fit for the side that holds its index, and writes the code for both. Returns the layout to publish.
CREATE OR REPLACE FUNCTION knn._set_fit(id text, recipe jsonb, side text, fit knn._fit) RETURNS jsonb
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fit_id uuid := gen_random_uuid();
    space knn._space := knn._space_of(knn._retyped(recipe), fit.scaling);
    sketcher knn._sketcher := CASE WHEN fit.scaling IS NOT NULL THEN knn._sketcher_of(recipe, fit) END;
    layout jsonb := knn._layout_of(knn._source(recipe), fit_id, side, fit, space, sketcher);
BEGIN
    PERFORM knn._index_rows(id, side);
    EXECUTE format('
        UPDATE knn_store.%s_fit
        SET (id, recipe_id, at, graph) = ($1, $2, clock_timestamp(), NULL),
            (scaling, sketching, basis, class_weights) = ROW(($3).*),
            (balanced, space, sketcher, effects, is_private) = ($4, $5, $6, $7, $8)
        WHERE one', id)
    USING fit_id, knn._recipe_id(recipe), fit, recipe @> '{"class_weight": "balanced"}', space, sketcher,
        CASE WHEN recipe @> '{"adjust": true}'
        THEN knn._shapes_of(fit.scaling -> 'shapes', 1, jsonb_array_length(fit.scaling #> '{shapes, units}')) END,
        knn._is_fit_private(recipe);
    IF fit.scaling IS NULL THEN
        EXECUTE format('UPDATE knn_store.%s_state SET seen = ''{}'', checked = ''{}'' WHERE one', id);
    END IF;
    -- An index with no rows yet has one leaf, which splits as they come.
    EXECUTE format('
        INSERT INTO knn_store.%s_cells_%s (id, capacity, parent, radius, %s)
        SELECT 1, 600, 0, 0, array_fill(0::real, ARRAY[$1])::knn._%3$s
        WHERE NOT EXISTS (SELECT FROM knn_store.%1$s_cells_%2$s)',
        id, side, layout ->> 'sketch') USING (layout -> 'dims')::integer;
    PERFORM knn._load_code(id, recipe, layout, knn._store_owner(id));
    EXECUTE format('UPDATE knn_store.%s_state SET classes = CASE WHEN $1 THEN knn_store.%1$s_scan_classes($2) END
                    WHERE one', id) USING knn._has_class_map(recipe), space.sized;
    RETURN layout;
END $$;

-- Makes this store the model of its name. The one that it `replaces` is swept away later, outside this transaction.
CREATE OR REPLACE FUNCTION knn._publish(id text, recipe jsonb, layout jsonb, replaces text) RETURNS void
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    PERFORM knn._order('publish', id, recipe, layout, replaces);
    EXECUTE format('COMMENT ON TABLE knn_store.%s_bell IS %L', id, recipe);
    IF replaces <> id AND pg_has_role(knn._store_owner(replaces), 'USAGE') THEN
        EXECUTE format('COMMENT ON TABLE knn_store.%s_bell IS NULL', replaces);
    END IF;
END $$;

-- While an index is being planted (model/plant.sql), a cell's stage is a capacity that it cannot outgrow.
CREATE OR REPLACE FUNCTION knn._of_sample() RETURNS integer IMMUTABLE RETURN 2147483647;
CREATE OR REPLACE FUNCTION knn._to_fill() RETURNS integer IMMUTABLE RETURN 2147483646;

-- One row in so many is in the sample.
CREATE OR REPLACE FUNCTION knn._sparsity() RETURNS integer IMMUTABLE RETURN 256;

-- The same number of children on each of as few levels as will do: up to 90, as in Python's clustering.
CREATE OR REPLACE FUNCTION knn._fan(rows float8) RETURNS integer IMMUTABLE
RETURN ceil((rows / 200) ^ (1 / ceil(ln(rows / 200) / ln(90))));

-- What a cell with so many rows takes next, at that `stage`.
CREATE OR REPLACE FUNCTION knn._next_capacity(stage integer, rows bigint) RETURNS integer IMMUTABLE
RETURN CASE
    WHEN stage = knn._of_sample() THEN
        CASE WHEN rows * knn._sparsity() > 300 * 90 THEN stage ELSE knn._to_fill() END
    -- Far more than that are nearly all equal, and moving them would be too long a step.
    WHEN rows BETWEEN 401 AND 100000 THEN stage
    ELSE greatest(600, 2 * rows) END;

-- pgvector's HNSW index over the sketches. Returns its name.
CREATE OR REPLACE FUNCTION knn._build_graph(id text, recipe jsonb, layout jsonb) RETURNS text
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rows text := format('%s_rows_%s', id, layout ->> 'side');
    dims integer := layout -> 'dims';
    norm integer := (knn._metric(recipe)).power;
    name text := format('%s_graph_%s%s_l%s', rows, layout ->> 'sketch', dims, norm);
    memory text := current_setting('maintenance_work_mem');
    workers text := current_setting('max_parallel_maintenance_workers');
    pgvector record;
    size bigint;
BEGIN
    SELECT extnamespace::regnamespace AS home,
           string_to_array(substring(extversion FROM '^\d+\.\d+\.\d+'), '.')::integer[] AS version
    INTO pgvector FROM pg_extension WHERE extname = 'vector';
    EXECUTE format('SELECT row_count * $1 >> 20 FROM knn_store.%s_state', id) INTO size USING 4 * dims + 800;
    PERFORM set_config('maintenance_work_mem', least(greatest(size, 64), 2048) || 'MB', true);
    -- Before that, parallel builds could crash.
    PERFORM set_config('max_parallel_maintenance_workers', '0', true) WHERE pgvector.version < '{0, 8, 2}';
    -- The condition lets a subscriber that has this index take the sketches of a later fit.
    EXECUTE format('CREATE INDEX IF NOT EXISTS %I ON knn_store.%I USING hnsw ((%s::%s.%3$s(%5$s)) %4$s.%3$s_l%6$s_ops)
                    WHERE knn._dims(%3$s) = %5$s',
        name, rows, layout ->> 'sketch', pgvector.home, dims, norm);
    PERFORM set_config('maintenance_work_mem', memory, true),
        set_config('max_parallel_maintenance_workers', workers, true);
    RETURN 'knn_store.' || name;
END $$;

-- What a model has fitted. Another owner's store is read through its gate.
CREATE OR REPLACE FUNCTION knn._fit_of(model knn._catalog) RETURNS knn._fit
LANGUAGE plpgsql STABLE AS $$
DECLARE
    fit knn._fit;
BEGIN
    IF model.layout IS NOT NULL AND knn._store_owner(model.id) IS NOT NULL THEN
        EXECUTE format('SELECT scaling, sketching, basis, class_weights FROM knn_store.%s_%s', model.id,
            CASE WHEN pg_has_role(knn._store_owner(model.id), 'USAGE') THEN 'fit' ELSE 'gate' END) INTO fit;
    END IF;
    RETURN fit;
END $$;
