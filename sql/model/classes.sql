-- The classes of a calibrated model, kept current without a table scan for each prediction.
-- A class map is a JSON object from "<target number>:<label>" to the keys of up to two witnesses: rows of that class.
-- The stored map has the class of every row that is not pending in the log. It may have more, so readers verify it.

CREATE OR REPLACE FUNCTION knn._template_classes() RETURNS text IMMUTABLE RETURN $template$
-- The class map of the rows that the caller sees and that can vote.
-- Its witnesses are the smallest and the largest key, so that a delete in key order leaves one until the end.
CREATE OR REPLACE FUNCTION {m}_scan_classes(sized boolean) RETURNS jsonb
LANGUAGE plpgsql STABLE SET enable_seqscan = on SET enable_bitmapscan = on SET extra_float_digits = 1 AS $body$
#variable_conflict use_variable
BEGIN
    RETURN (
        SELECT knn._build_class_map(jsonb_agg(jsonb_build_array(_c.labels, _c.first_key, _c.last_key)))
        FROM (
            SELECT {class_labels}, min({stored_key}), max({stored_key})
            FROM (SELECT sized) q (sized), {source} _s WHERE {usable} AND {votes}
            GROUP BY 1) _c (labels, first_key, last_key));
END $body$;

-- Verifies the witnesses of `class_map`, and adds the classes of the rows with `keys`.
-- A class that has no witness left gets an empty array: only a scan can tell whether it still has rows.
CREATE OR REPLACE FUNCTION {m}_update_classes(sized boolean, class_map jsonb, keys {stored_type}[]) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT SET extra_float_digits = 1
{by_index} AS $body$
#variable_conflict use_variable
BEGIN
    keys := keys || ARRAY(SELECT jsonb_path_query(class_map, 'strict $.*[*]') #>> '{}')::{stored_type}[];
    RETURN (SELECT coalesce(jsonb_object_agg(_c.name, '[]'::jsonb), '{}') FROM jsonb_object_keys(class_map) _c (name))
        || (SELECT knn._build_class_map(jsonb_agg(jsonb_build_array(_c.labels, _c.first_key, _c.last_key)))
            FROM (
                SELECT _r.labels, min(_r.key), max(_r.key)
                FROM (SELECT sized) q (sized), {each_of:keys} LATERAL (
                    SELECT {class_labels}, {stored_key} FROM {source} _s
                    WHERE {picked:keys} AND {usable} AND {votes} OFFSET 0) _r (labels, key)
                GROUP BY 1) _c (labels, first_key, last_key));
END $body$;

-- For each target, an array of the labels of the rows that the caller sees and that can vote. NULL if there is none.
CREATE OR REPLACE FUNCTION {m}_list_classes() RETURNS jsonb
LANGUAGE plpgsql STABLE
{by_index} AS $body$
DECLARE
    sized boolean;
    class_map jsonb;
    pending {stored_type}[];
BEGIN
    SELECT (g.space).sized, g.classes, g.pending INTO sized, class_map, pending FROM {m}_gate g;
    class_map := CASE WHEN cardinality(pending) <= 50000 AND array_position(pending, NULL) IS NULL
        THEN {m}_update_classes(sized, class_map, pending) END;
    IF knn._needs_class_scan(class_map) THEN
        class_map := {m}_scan_classes(sized);
    END IF;
    RETURN knn._list_labels(class_map);
END $body$;
$template$;
