-- Keep the cells small and their tree shallow as the table grows. A leaf starts with about 200 rows, and takes 600.

CREATE OR REPLACE FUNCTION knn._template_split() RETURNS text IMMUTABLE RETURN $template$
CREATE OR REPLACE FUNCTION {m}_subtree(top integer) RETURNS integer[]
LANGUAGE sql STABLE AS $body$
    WITH RECURSIVE below (id) AS (
        SELECT top
        UNION ALL
        SELECT c.id FROM below, LATERAL (SELECT id FROM {m}_cells_{side} WHERE parent = below.id OFFSET 0) c)
    SELECT ARRAY(SELECT id FROM below LIMIT 201)
$body$;

CREATE OR REPLACE FUNCTION {m}_relieve(leaf integer) RETURNS void
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    top integer := leaf;
    above integer := leaf;
    size integer;
BEGIN
    IF (SELECT capacity < (SELECT count(*) FROM {m}_rows_{side} WHERE cell = leaf) FROM {m}_cells_{side}
        WHERE id = leaf AND capacity > 0 AND capacity < knn._to_fill()) IS NOT TRUE THEN
        RETURN;
    END IF;
    -- Rows that drift one way, as dates do, would grow a chain. Rebuild the largest small subtree that is too deep.
    FOR height IN 1 .. 12 LOOP
        above := (SELECT id FROM {m}_cells_{side} WHERE id = (SELECT parent FROM {m}_cells_{side} WHERE id = above));
        size := cardinality({m}_subtree(above));
        EXIT WHEN above IS NULL OR size > 200;
        top := CASE WHEN height > 2 + log(4, size) THEN above ELSE top END;
    END LOOP;
    PERFORM {m}_split(top);
END $body$;

CREATE OR REPLACE FUNCTION {m}_split(top integer) RETURNS void
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    old integer[] := {m}_subtree(top);
    size bigint := (SELECT count(*) FROM {m}_rows_{side} WHERE cell = ANY (old));
    children record := {m}_divide(top, least(size / 200 + 1, 32)::integer);
BEGIN
    UPDATE {m}_cells_{side} SET capacity = 2 * size WHERE id = ANY (old) AND capacity > 0 AND children.ids IS NULL;
    PERFORM {m}_split(child) FROM unnest(children.ids, children.sizes) made (child, members)
    WHERE members > 600 AND members < 0.95 * size;
END $body$;

-- Share out all the rows below a cell among new children of it. There are none if the rows are equal.
CREATE OR REPLACE FUNCTION {m}_divide(top integer, fan integer, OUT ids integer[], OUT sizes bigint[])
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    old integer[] := {m}_subtree(top);
    first integer := (SELECT max(id) FROM {m}_cells_{side});
    sample knn._{sketch}[] := ARRAY(
        SELECT {sketch} FROM {m}_rows_{side} WHERE cell = ANY (old) ORDER BY hashtext(key::text) LIMIT 24 * fan);
    centres knn._{sketch}[] := ARRAY(SELECT DISTINCT unnest(sample[:fan]));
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
    DELETE FROM {m}_cells_{side} WHERE id = ANY (old[2:]);
    UPDATE {m}_cells_{side} SET capacity = 0 WHERE id = top;
    -- Written out again in order, so that each new leaf lies on few pages.
    WITH gone AS (
        DELETE FROM {m}_rows_{side} WHERE cell = ANY (old) RETURNING {sketch} AS sketch, key, hash
    ), moved AS (
        INSERT INTO {m}_rows_{side} (cell, {sketch}, key, hash)
        SELECT (SELECT first + n FROM unnest(centres) WITH ORDINALITY c (centre, n) ORDER BY knn._l2(centre, sketch)
            LIMIT 1),
               sketch, key, hash
        FROM gone ORDER BY 1 RETURNING cell, {sketch} AS sketch
    ), children AS (
        SELECT cell, count(*) AS members, max({distance}(sketch, centres[cell - first])) AS radius
        FROM moved GROUP BY cell
    ), made AS (
        INSERT INTO {m}_cells_{side} (id, parent, capacity, radius, {sketch})
        SELECT cell, top, greatest(600, members * 5 / 4), radius, centres[cell - first] FROM children
    )
    SELECT array_agg(cell), array_agg(members) INTO ids, sizes FROM children;
END $body$;
$template$;
