-- Calibrated probabilities, and the classes that share them.

-- Whether a model stores a class map. It needs a log that records every change to the model's rows.
CREATE OR REPLACE FUNCTION knn._has_class_map(recipe jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN recipe ? 'calibration' AND knn._has_index(recipe) AND NOT knn._looks_outside(recipe);
END $$;

-- Builds a class map (model/classes.sql). Each element of `groups` has a label for each target, then two keys.
CREATE OR REPLACE FUNCTION knn._build_class_map(groups jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(target_number || ':' || label, jsonb_build_array(first_key, last_key)), '{}')
        FROM (
            SELECT target_number, label, min(entry ->> 1), max(entry ->> 2)
            FROM jsonb_array_elements(groups) entry,
                 jsonb_array_elements_text(entry -> 0) WITH ORDINALITY labels (label, target_number)
            GROUP BY 1, 2) classes (target_number, label, first_key, last_key));
END $$;

-- Whether a class map is missing, or has a class without a witness.
CREATE OR REPLACE FUNCTION knn._needs_class_scan(class_map jsonb) RETURNS boolean IMMUTABLE
RETURN coalesce(class_map @? 'strict $.* ? (@.size() == 0)', true);

-- For each target, an array of its labels in a class map.
CREATE OR REPLACE FUNCTION knn._list_labels(class_map jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_agg(labels ORDER BY target_number)
        FROM (SELECT split_part(name, ':', 1)::integer, jsonb_agg(substr(name, strpos(name, ':') + 1))
              FROM jsonb_object_keys(class_map) name GROUP BY 1) targets (target_number, labels));
END $$;

-- The probability of every class of one target, largest first. knn_pg/_math/calibration.py has the formula.
-- `labels` and `totals` are the result of knn._tally_votes, and `classes` that of the model's list_classes.
CREATE OR REPLACE FUNCTION knn._calibrate(
    recipe jsonb, target text, classes jsonb, labels text[], totals float8[], total_vote float8, square_sum float8)
RETURNS TABLE (label text, probability float8) LANGUAGE plpgsql STABLE ROWS 3 AS $$
DECLARE
    uniform_weight constant float8 := 1e-6;
    effective_count constant float8 := total_vote ^ 2 / square_sum;
    smoothing constant float8 := (recipe #>> '{calibration, pseudocount}')::float8 + 1 / effective_count ^ 2;
    exponent constant float8 := recipe #>> '{calibration, exponent}';
    target_index integer;
    is_numeric boolean;
BEGIN
    SELECT t.ordinal - 1, t.spec ->> 'form' IN ('number', 'real') INTO target_index, is_numeric
    FROM jsonb_array_elements(recipe -> 'targets') WITH ORDINALITY t (spec, ordinal)
    WHERE t.spec ->> 'name' = coalesce(target, t.spec ->> 'name') LIMIT 1;
    RETURN QUERY
    SELECT n.label, n.normalized + uniform_weight * (1 / n.class_count - n.normalized)
    FROM (
        SELECT s.label, s.vote_rank, s.odds / sum(s.odds) OVER (), (count(*) OVER ())::float8
        FROM (
            SELECT coalesce(v.label, c.label), CASE WHEN v.total > 0 THEN v.ordinal END,
                   (effective_count * (coalesce(v.total, 0) / total_vote) + smoothing) ^ exponent
            FROM unnest(labels, totals) WITH ORDINALITY v (label, total, ordinal)
            FULL JOIN jsonb_array_elements_text(classes -> target_index) c (label) ON c.label = v.label
            WHERE v.total > 0 OR c.label IS NOT NULL
        ) s (label, vote_rank, odds)
    ) n (label, vote_rank, normalized, class_count)
    ORDER BY n.vote_rank, CASE WHEN is_numeric THEN n.label::numeric END, n.label COLLATE "C";
END $$;
