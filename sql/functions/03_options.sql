-- One table each of the kinds of feature, the metrics, the scalings and the weightings.

-- In the order in which features are stored and added up, with the forms of column that each can be made of.
CREATE OR REPLACE VIEW knn._kinds (name, position, is_array, forms) AS VALUES
    ('number', 1, false, '{number, real, bool, date, timestamp, time, interval}'::text[]),
    ('category', 2, false, '{text, padded, caseless, uuid, number, real, bool}'),
    ('tags', 3, true, '{text, padded, caseless, uuid, number, real, bool}'),
    ('vector', 4, false, '{vector}');

-- Cosine is Euclidean between unit vectors. Without a power, the recipe's p counts.
CREATE OR REPLACE VIEW knn._metrics (name, power, cosine) AS VALUES
    ('euclidean', 2::float8, false),
    ('manhattan', 1, false),
    ('cosine', 2, true),
    ('chebyshev', 'Infinity', false),
    ('minkowski', NULL, false);

-- Aggregates over the values {x}. They have been moved by {mean}, so that large ones keep their digits.
CREATE OR REPLACE VIEW knn._scalings (name, needs_rows, logged, learned, centre, scale) AS VALUES
    ('standard', true, false, false, '{mean} + avg({x})', 'stddev_pop({x})'),
    ('log', true, true, false, '{mean} + avg({x})', 'stddev_pop({x})'),
    ('minmax', true, false, false, '{mean} + min({x})', 'max({x}) - min({x})'),
    ('robust', true, false, false, '{mean} + percentile_cont(0.5) WITHIN GROUP (ORDER BY {x})',
        'percentile_cont(0.75) WITHIN GROUP (ORDER BY {x}) - percentile_cont(0.25) WITHIN GROUP (ORDER BY {x})'),
    ('pinned', false, false, false, '0', '1'),  -- The recipe has its centre and scale.
    ('none', false, false, false, '0', '1'),
    ('learned', true, false, true, '0', '1'),
    ('stretched', true, false, true, '0', '1');

-- The vote of the i-th of the k neighbours at `distances`, which holds as many more as it looks `beyond` them.
CREATE OR REPLACE VIEW knn._weightings (name, beyond, vote) AS VALUES
    ('uniform', 0, '1'),
    ('distance', 0,
        'CASE WHEN distances[1] = 0 THEN (distances[i] = 0)::integer ELSE 1 / least(distances[i], 1e39) END'),
    ('kernel', 1, E'CASE WHEN distances[1] < distances[k + 1]\n'
        || 'THEN (1 - least(distances[i], 1e39) / least(distances[k + 1], 1e39)) ^ 2 ELSE 1 END');

CREATE OR REPLACE FUNCTION knn._unknown(what text, name text) RETURNS text STABLE
RETURN knn._fail('22023', format('The knn schema knows no %s "%s"', what, name), 'Run knn-pg upgrade.');

CREATE OR REPLACE FUNCTION knn._metric(recipe jsonb, OUT power float8, OUT cosine boolean)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT coalesce(m.power, (recipe ->> 'p')::float8), m.cosine INTO power, cosine
    FROM knn._metrics m WHERE m.name = recipe ->> 'metric';
    PERFORM knn._unknown('metric', recipe ->> 'metric') WHERE NOT FOUND;
END $$;

-- A recipe's features by kind. `nth` counts within the kind, and `start` the components of the vectors before.
-- A location is the last two numbers, whose `coordinate` is 1 and 2.
CREATE OR REPLACE FUNCTION knn._features(recipe jsonb)
RETURNS TABLE (
    spec jsonb, name text, kind text, place integer, nth integer, start integer, dims integer, weight float8,
    scaling knn._scalings, coordinate integer)
LANGUAGE plpgsql STABLE ROWS 10 AS $$
BEGIN
    RETURN QUERY
    SELECT f.spec, f.spec ->> 'name', coalesce(k.name, knn._unknown('kind of feature', f.spec ->> 'kind')),
           f.place::integer - 1, (row_number() OVER earlier)::integer,
           (sum((f.spec -> 'dims')::integer) OVER earlier)::integer - (f.spec -> 'dims')::integer,
           (f.spec -> 'dims')::integer, (f.spec -> 'weight')::float8, s,
           CASE WHEN recipe @> '{"location": true}'
                THEN nullif(greatest(f.place::integer + 2 - jsonb_array_length(recipe -> 'features'), 0), 0) END
    FROM jsonb_array_elements(recipe -> 'features') WITH ORDINALITY f (spec, place)
    LEFT JOIN knn._kinds k ON k.name = f.spec ->> 'kind'
    LEFT JOIN knn._scalings s ON s.name = f.spec ->> 'scaling'
    WHERE coalesce(s.name, knn._unknown('scaling', f.spec ->> 'scaling')) IS NOT NULL
    WINDOW earlier AS (PARTITION BY k.name ORDER BY f.place)
    ORDER BY k.position, f.place;
END $$;

-- Whether a row simply is its one vector, as embeddings mostly are.
CREATE OR REPLACE FUNCTION knn._is_lone(recipe jsonb) RETURNS boolean IMMUTABLE
RETURN jsonb_array_length(recipe -> 'features') = 1 AND recipe @> '{"features": [{"kind": "vector", "weight": 1}]}';

-- Whether a distance is simply a great circle, which grows with the straight line between two sketches.
CREATE OR REPLACE FUNCTION knn._is_on_globe(recipe jsonb) RETURNS boolean STABLE
RETURN recipe @> '{"location": true}' AND jsonb_array_length(recipe -> 'features') = 2
    AND (knn._metric(recipe)).power = 2;

CREATE OR REPLACE FUNCTION knn._has_index(recipe jsonb) RETURNS boolean IMMUTABLE
RETURN NOT recipe @> '{"index": false}';

CREATE OR REPLACE FUNCTION knn._imputes(recipe jsonb) RETURNS boolean IMMUTABLE
RETURN recipe @> '{"missing": "impute"}';

-- Every column that a recipe reads, the key first. One with two roles comes twice.
CREATE OR REPLACE FUNCTION knn._uses(recipe jsonb) RETURNS TABLE (path text[], role text, spec jsonb)
LANGUAGE sql IMMUTABLE ROWS 10 AS $$
    SELECT '{key}'::text[], 'key', recipe -> 'key' WHERE NOT recipe -> 'key' ? 'parts'
    UNION ALL
    SELECT ARRAY['key', 'parts', (place - 1)::text], 'key', spec
    FROM jsonb_array_elements(recipe #> '{key, parts}') WITH ORDINALITY used (spec, place)
    UNION ALL
    SELECT ARRAY[role, (place - 1)::text], role, spec
    FROM unnest('{features, targets, same, before, where_columns, groups}'::text[]) role,
         jsonb_array_elements(recipe -> role) WITH ORDINALITY used (spec, place)
$$;

-- The columns that a search reads. Only cross-validation reads those of `groups`.
CREATE OR REPLACE FUNCTION knn._names(recipe jsonb) RETURNS text[] IMMUTABLE
RETURN ARRAY(SELECT spec ->> 'name' FROM knn._uses(recipe) WITH ORDINALITY WHERE role <> 'groups'
             GROUP BY 1 ORDER BY min(ordinality));
