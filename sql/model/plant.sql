-- Build the index of a large table from the top down, in steps that upkeep can stop between.
-- Growing it row by row would choose the upper cells by the first few rows, and scatter each leaf over many pages.
--   1. A sample of the rows goes into the empty index, and its cells are split until each stands for a last level.
--   2. Reconciling places all the other rows.
--   3. Each of those cells is split into leaves, which writes its rows out in order.

CREATE OR REPLACE FUNCTION knn._template_plant() RETURNS text IMMUTABLE RETURN $template$
-- Logs the sample, if the index is still one leaf and the table is large. Returns whether it did.
CREATE OR REPLACE FUNCTION {m}_sow() RETURNS boolean
LANGUAGE plpgsql VOLATILE AS $body$
#variable_conflict use_variable
DECLARE
    pages bigint;
    share float8;
BEGIN
    -- A step would be too long with very long sketches, which fill a page each anyway, or for a short timeout.
    IF {grouped} OR {dims} > 400 OR knn._time_limit() < statement_timestamp() + interval '1 s'
       OR (SELECT c.id > 1 OR c.capacity <> 600 FROM {m}_cells_{side} c ORDER BY c.id DESC LIMIT 1) THEN
        RETURN false;
    END IF;
    pages := (SELECT sum(pg_relation_size(member)) / 8192 FROM knn._family(to_regclass({source_name})) member);
    IF pages < 128 THEN
        RETURN false;
    END IF;
    share := least(8192.0 / pages, 1);  -- Of the pages, so that this step is short at any size.
    INSERT INTO {m}_log (id, key)
    SELECT nextval('{m}_logged'), {stored_key} FROM {source} _s TABLESAMPLE SYSTEM (100 * share) REPEATABLE (0)
    WHERE {keyed} AND hashtext(_s.ctid::text) & 65535 < 65536 * least(1 / share / knn._sparsity(), 0.1);
    UPDATE {m}_cells_{side} c SET capacity = knn._of_sample() WHERE c.id = 1;
    RETURN true;
END $body$;

-- Deals with one cell that is at this stage. Returns whether there was one.
CREATE OR REPLACE FUNCTION {m}_plant(stage integer) RETURNS boolean
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    top integer := (SELECT id FROM {m}_cells_{side} WHERE capacity = stage AND capacity >= knn._to_fill() LIMIT 1);
    size bigint;
    children record;
BEGIN
    IF top IS NULL THEN
        RETURN false;
    END IF;
    size := (SELECT count(*) FROM {m}_rows_{side} WHERE cell = top);
    IF knn._next_capacity(stage, size) <> stage THEN
        UPDATE {m}_cells_{side} SET capacity = knn._next_capacity(stage, size) WHERE id = top;
        RETURN true;
    END IF;
    -- The first leaf gives way to its children, which spares each search a level.
    SELECT * INTO children FROM {m}_divide(CASE WHEN (SELECT max(id) FROM {m}_cells_{side}) > 1 THEN top ELSE 0 END,
        knn._fan(size * CASE stage WHEN knn._of_sample() THEN knn._sparsity() ELSE 1 END));
    UPDATE {m}_cells_{side} c
    SET capacity = CASE WHEN child.members < size THEN knn._next_capacity(stage, child.members)
                        WHEN stage = knn._of_sample() THEN knn._to_fill() ELSE 2 * size END
    FROM unnest(coalesce(children.ids, ARRAY[top]), coalesce(children.sizes, ARRAY[size])) child (id, members)
    WHERE c.id = child.id;
    RETURN true;
END $body$;
$template$;
