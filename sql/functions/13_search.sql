-- What every model's search shares.

-- Between a distance and the Euclidean one of its sketches. Cosine is half the square of that between unit vectors,
-- give or take rounding. On a globe with a `diameter`, it is the arc over that chord.
CREATE OR REPLACE FUNCTION knn._as_euclidean(distance float8, cosine boolean, diameter float8) RETURNS float8 IMMUTABLE
RETURN CASE WHEN cosine THEN sqrt(2 * (distance + 2::float8 ^ -47))
            WHEN diameter > 0 THEN diameter * sin(least(distance / diameter, pi() / 2)) ELSE distance END;
CREATE OR REPLACE FUNCTION knn._from_euclidean(distance float8, cosine boolean, diameter float8) RETURNS float8
IMMUTABLE
RETURN CASE WHEN cosine THEN distance ^ 2 / 2 + 2::float8 ^ -47
            WHEN diameter > 0 THEN diameter * asin(distance / greatest(distance, diameter)) * 1.000001
            ELSE distance END;

-- Postgres raises where a cast to real underflows or overflows, so the ends of its range stand in while ranking.
CREATE OR REPLACE FUNCTION knn._rounded(distance float8) RETURNS real IMMUTABLE PARALLEL SAFE
RETURN least(greatest(distance, 1.4e-45::float8), 3.4028234e38::float8)::real;
CREATE OR REPLACE FUNCTION knn._unrounded(distances float8[]) RETURNS float8[] IMMUTABLE
RETURN array_replace(array_replace(distances, 1.4e-45::real::float8, 0), 3.4028234e38::real::float8, 'Infinity');

-- Of more rows than this that tie with the k-th voter, those with the smallest key hashes vote.
CREATE OR REPLACE FUNCTION knn._max_tied_voters() RETURNS integer IMMUTABLE PARALLEL SAFE RETURN 1000;

-- A scan computes this for every tied row, so integer keys take a quadratic modulo 2^31 - 1 instead of SHA-256.
CREATE OR REPLACE FUNCTION knn._tie_hash(key bigint) RETURNS bigint IMMUTABLE PARALLEL SAFE
RETURN abs(key % 2147483647::bigint * 1327217885::bigint % 2147483647::bigint
           * (key % 2147483647::bigint + 1013904223::bigint)) % 2147483647::bigint;
CREATE OR REPLACE FUNCTION knn._tie_hash(key text) RETURNS bytea STABLE PARALLEL SAFE
RETURN sha256(convert_to(key, 'UTF8'));

-- Where the cells of a group begin. No cell has such an id.
CREATE OR REPLACE FUNCTION knn._root(labels text[]) RETURNS bigint STABLE PARALLEL SAFE
RETURN knn._code(labels::text) & 4611686018427387903 | 4294967296;

-- How many rows are likely to hold so many of those that count, if there are `sparsity` rows for each of those.
CREATE OR REPLACE FUNCTION knn._enough(wanted float8, sparsity float8) RETURNS float8 IMMUTABLE
RETURN wanted * CASE WHEN sparsity > 1.01 THEN sparsity * (1 + 2 / sqrt(wanted)) ELSE 1 END;

-- How deep into the graph a search must go for so many rows of a group, and the effort that keeps the recall down to
-- there. It has none beyond what was measured, or where the group's own cells are quicker.
CREATE OR REPLACE FUNCTION knn._effort(graph jsonb, wanted integer, root bigint, OUT depth integer, OUT effort integer)
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    share float8 := CASE WHEN root <> 0
        THEN jsonb_path_query_first(graph, '$[*] ? (@.root == $root).share', jsonb_build_object('root', root::text))
        ELSE '1' END;
    asked jsonb;
    above jsonb;
    below jsonb;
BEGIN
    depth := knn._enough(wanted, 1 / share) * sign(share);  -- NULL for a small group, which has no share.
    asked := jsonb_build_object('k', depth - 1);  -- One more is wanted where the query is itself a row.
    above := jsonb_path_query_first(graph, '$[*] ? (@.k >= $k)', asked);
    below := jsonb_path_query_array(graph, '$[*] ? (@.k >= 10 && @.k < $k)', asked) -> -1;
    effort := above -> 'effort';
    IF below IS NOT NULL THEN
        effort := effort - (effort - (below -> 'effort')::integer) * ((above -> 'k')::integer - depth + 1)
            / ((above -> 'k')::integer - (below -> 'k')::integer);
    END IF;
    IF effort > depth + share * (above -> 'rows')::float8 / 40 THEN
        effort := NULL;
    END IF;
END $$;

-- How many candidates from the index take as long as measuring the rows of a plan.
CREATE OR REPLACE FUNCTION knn._worth(cost float8, matches float8, reads_all boolean, scan_cost float8) RETURNS float8
IMMUTABLE RETURN cost / CASE WHEN reads_all THEN 4 ELSE 10 END + matches * scan_cost;

-- A condition that every row before this moment meets, in a form that the planner and an index understand.
CREATE OR REPLACE FUNCTION knn._sql_until(before text[], moment float8, exact_moment numeric) RETURNS text STABLE
RETURN format('_s.%I <= ', before[1]) || CASE
    WHEN before[2] IN ('date', 'timestamp') THEN
        CASE WHEN moment BETWEEN -6e10 AND 2e11 THEN quote_literal(knn._text(to_timestamp(ceil(moment) + 1))) END
    WHEN before[2] = 'real' THEN knn._sql_float(moment)
    WHEN moment = 0 AND exact_moment <> 0 THEN NULL  -- As float8, that literal would underflow.
    WHEN before[2] = 'number' THEN format('(%s)', trim_scale(exact_moment)) END;

-- Postgres leaves what it takes to be dear until the rows are sorted and cut.
CREATE OR REPLACE FUNCTION knn._late(value anyelement) RETURNS anyelement
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE COST 11 AS $$ BEGIN RETURN value; END $$;

-- The keys that a query gives, however the planner likes to find them.
CREATE OR REPLACE FUNCTION knn._matching(query text, allowed anyarray, sample anycompatiblearray,
    OUT keys anycompatiblearray)
LANGUAGE plpgsql STABLE
SET enable_seqscan = on SET enable_bitmapscan = on SET enable_hashjoin = on SET enable_mergejoin = on AS $$
BEGIN
    EXECUTE format('SELECT ARRAY(%s)', query) INTO keys USING allowed;
END $$;

-- From the whole table or some candidates, the keys that meet a condition and are worth ranking.
-- `each_of` and `picked` find the rows whose keys are in $1.
-- `measured` gives each row's key, its order, its distance from the point $2 and its stored key;
-- that distance is rough if there are `sifted_dims`, and then all within its error of the last one wanted are kept.
-- Testing for missing values takes a quarter of a scan's time. If `hasty` ($9), they are measured too, and come last.
-- Rows at `tie_distance` are ordered by knn._tie_hash before their key.
CREATE OR REPLACE FUNCTION knn._narrow(
    key text, source text, each_of text, picked text, measured text, condition text, few boolean,
    candidates anyarray, only_candidates boolean, q knn._point, voting boolean, most integer, radius float8,
    sifted_dims integer, rough_share float8, rough_error float8, labels text[], hasty boolean, tie_distance real,
    OUT keys anyarray)
LANGUAGE plpgsql STABLE
SET enable_seqscan = on SET enable_bitmapscan = on SET enable_hashjoin = on SET enable_mergejoin = on AS $$
BEGIN
    IF condition IS NOT NULL AND (only_candidates OR few) THEN
        EXECUTE CASE WHEN only_candidates THEN
            format('SELECT ARRAY(SELECT _f.* FROM %s LATERAL (SELECT %s FROM %s WHERE %s AND %s OFFSET 0) _f)',
                each_of, key, source, picked, condition)
        ELSE
            format('SELECT ARRAY(SELECT %s FROM %s WHERE %s LIMIT 3000)', key, source, condition)
        END INTO keys USING candidates;
        IF only_candidates OR cardinality(keys) < 3000 THEN
            IF sifted_dims <= 32 OR cardinality(keys) <= most THEN
                RETURN;
            END IF;
            candidates := keys;
            only_candidates := true;
        END IF;
    END IF;
    EXECUTE format(CASE WHEN sifted_dims > 0 THEN
        'WITH rough AS MATERIALIZED (
             SELECT measured.key, measured.distance FROM %s measured (key, sorted, distance))
         SELECT array_agg(key) FROM rough
         WHERE distance <= least($5, (SELECT distance FROM rough WHERE $4 > 0 ORDER BY 1 OFFSET $4 - 1 LIMIT 1))
                           * (1 + 3 * $6) + 3 * $7 OR distance = ''Infinity'''
    ELSE
        'SELECT array_agg(key) FROM (
             SELECT knn._late(measured.key), knn._rounded(coalesce(measured.distance, ''NaN''))
             FROM %s measured (key, sorted, distance, stored) ORDER BY 2, %s measured.sorted LIMIT $4
         ) best (key, distance) WHERE distance <= $5' END,
        CASE WHEN only_candidates
             THEN format('%s LATERAL (%s AND %s OFFSET 0)', each_of, measured, replace(picked, '(SELECT $1)', '$1'))
             ELSE format('(%s AND %s)', measured, coalesce(condition, 'true')) END,
        CASE WHEN tie_distance IS NOT NULL
             THEN 'CASE WHEN knn._rounded(measured.distance) = $10 THEN knn._tie_hash(measured.stored) END,' END)
    INTO keys USING candidates, q, voting, most, radius, rough_share, rough_error, labels, hasty, tie_distance;
EXCEPTION WHEN data_exception THEN
    IF NOT hasty THEN
        RAISE;
    END IF;
    keys := '{}';
END $$;

-- Which of a model's targets a prediction is for. The task 'voters' asks only for the rows that would vote.
CREATE OR REPLACE FUNCTION knn._target(model text, own_task text, targets text[], task text, wanted text)
RETURNS integer
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF own_task IS NULL THEN
        PERFORM knn._fail('22023', format('Model "%s" has no target to predict', model), 'Create it with a target.');
    ELSIF task = 'voters' THEN
        RETURN NULL;
    ELSIF own_task <> task THEN
        PERFORM knn._fail('22023', format('Model "%s" is for %s', model, own_task),
            CASE own_task WHEN 'regression' THEN 'Use knn.regress.' ELSE 'Use knn.classify or knn.probabilities.' END);
    ELSIF (wanted IS NULL AND cardinality(targets) = 1 OR wanted = ANY (targets)) IS NOT TRUE THEN
        PERFORM knn._fail('22023', format('Model "%s" predicts: %s', model, array_to_string(targets, ', ')),
            'Name one of them with target =>.');
    END IF;
    RETURN coalesce(array_position(targets, wanted), 1);
END $$;

-- Says why a search cannot start.
CREATE OR REPLACE FUNCTION knn._refuse(model text, k integer, skip integer, radius float8)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN k < 1 OR k > 10000 THEN knn._fail('22023', format('k is %s', k), 'Give a whole number from 1 to 10000.')
        WHEN skip < 0 OR skip > 10000 - coalesce(k, 1) THEN knn._fail('22023',
            format('offset is %s', skip), 'Give 0 or more, and at most 10000 together with k.')
        WHEN radius < 0 OR radius = 'NaN' THEN knn._fail('22023', format('radius is %s', radius), 'Give 0 or more.')
        ELSE knn._fail('55000', format('Model "%s" has no scaling yet: its table had no rows to fit it on', model),
            format('Refresh it first, as with SELECT knn.refresh(%L).', model)) END;
END $$;

CREATE OR REPLACE FUNCTION knn._refuse_key(source text, name text, key text, repeated boolean) RETURNS boolean STABLE
RETURN CASE WHEN repeated
    THEN knn._fail('22023', format('Key "%s" of %s is not unique: %s repeats', name, source, key),
        'Create the model again with a key that is, or remove the duplicate.')
    ELSE knn._fail('P0002', format('No row of %s has %s = %s', source, name, quote_nullable(key)),
        'Give the key of a row that exists and that you may read.') END;
