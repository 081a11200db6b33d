-- From the nearest rows to their votes.

CREATE OR REPLACE FUNCTION knn._template_votes() RETURNS text IMMUTABLE RETURN $template$
-- The additive model's outputs for these rows, one row of the array for each.
CREATE OR REPLACE FUNCTION {m}_scores(effects knn._shapes, keys text[]) RETURNS float8[]
LANGUAGE plpgsql STABLE
{by_index} AS $body$
#variable_conflict use_variable
BEGIN
    RETURN ARRAY(
        SELECT _f.scores FROM unnest(keys) WITH ORDINALITY _n (key, place), LATERAL (
            SELECT ARRAY(
                SELECT effects.intercepts[_o.shift / effects.width + 1]{effects}
                FROM (SELECT generate_series(0, cardinality(effects.levels) - 1, effects.width)) _o (shift))
            FROM {source} _s WHERE {is:_n.key} AND {member} LIMIT 1) _f (scores)
        ORDER BY _n.place);
END $body$;

-- The voters with their votes on the nth target, from the ranked rows. Rows that tie with the k-th come in hash order.
-- If t of them share the last r votes, they get r each and the nearer rows t each, so uniform votes stay integers.
-- With nth NULL it returns the rows that a client needs to vote, and `vote` is set only for the tied ones.
CREATE OR REPLACE FUNCTION {m}_votes(
    q knn._point, k integer, nth integer, keys text[], distances float8[], targets text[], class_weights jsonb,
    effects knn._shapes)
RETURNS SETOF knn._neighbor LANGUAGE plpgsql STABLE AS $body$
#variable_conflict use_variable
DECLARE
    voter_count integer := least(k, cardinality(keys));
    nearer_count integer;   -- How many are nearer than the k-th. NULL unless the next row ties with it.
    votes float8[];
    scores float8[];
BEGIN
    IF distances[k + 1] = distances[k] THEN
        nearer_count := array_position(distances, distances[k]) - 1;
        voter_count := nearer_count + CASE WHEN {kth_vote} > 0
            THEN least(cardinality(array_positions(distances, distances[k])), knn._max_tied_voters()) ELSE 0 END;
    END IF;
    IF nth IS NULL AND (nearer_count IS NULL OR nearer_count = voter_count) THEN
        voter_count := least(k + {beyond}, cardinality(keys));
    END IF;
    IF effects.units <> '{}' THEN  -- With one class there is nothing to adjust.
        scores := {m}_scores(effects, keys[:voter_count]);
    END IF;
    IF nth IS NULL THEN
        FOR i IN 1 .. voter_count LOOP
            RETURN NEXT (i, keys[i], distances[i], targets[i], CASE WHEN i > nearer_count THEN k - nearer_count END,
                NULL, scores[i:i])::knn._neighbor;
        END LOOP;
        RETURN;
    END IF;
    targets := targets[:voter_count];
    FOR i IN 1 .. voter_count LOOP
        votes[i] := {vote};
        IF nearer_count < voter_count THEN
            votes[i] := votes[i] * (CASE WHEN i > nearer_count THEN k ELSE voter_count END - nearer_count);
        END IF;
        IF cardinality({target_names}) > 1 THEN
            targets[i] := targets[i]::jsonb ->> nth - 1;
        END IF;
    END LOOP;
    IF scores IS NOT NULL AND {task} = 'regression' THEN
        targets := knn._adjusted_amounts(effects, nth, knn._scores(effects, q), scores, targets);
    ELSIF scores IS NOT NULL THEN
        votes := knn._adjusted_votes(effects, nth, knn._scores(effects, q), scores, targets, votes);
    END IF;
    IF {balanced} AND class_weights IS NULL THEN
        class_weights := knn._balanced((SELECT r.recipe FROM knn._recipes r WHERE r.id = '{id}'));
    END IF;
    FOR i IN 1 .. cardinality(targets) LOOP
        RETURN NEXT (i, keys[i], distances[i], targets[i],
            coalesce((class_weights -> nth - 1 -> targets[i])::float8, 1) * votes[i],
            CASE WHEN ({numeric_labels})[nth] THEN targets[i]::numeric END, NULL)::knn._neighbor;
    END LOOP;
END $body$;
$template$;
