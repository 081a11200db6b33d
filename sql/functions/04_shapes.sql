-- Shapes: what an additive model of the target has learned of each number and category. Only Python fits them.

-- How many slots a number has: one before, between and after up to 20 knots, and a last one for a missing value.
CREATE OR REPLACE FUNCTION knn._stride() RETURNS integer IMMUTABLE PARALLEL SAFE RETURN 22;

CREATE OR REPLACE FUNCTION knn._is_learned(recipe jsonb) RETURNS boolean STABLE
RETURN EXISTS (SELECT FROM knn._features(recipe) f WHERE (f.scaling).learned);

CREATE OR REPLACE FUNCTION knn._has_shapes(recipe jsonb) RETURNS boolean STABLE
RETURN knn._is_learned(recipe) OR recipe @> '{"adjust": true}';

-- The stored shapes as straight pieces to look up. Output 0 holds the positions, and the others the effects.
CREATE OR REPLACE FUNCTION knn._shapes_of(stored jsonb, first integer, last integer) RETURNS knn._shapes
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    numbers integer := jsonb_array_length(stored -> 'knots');
    shapes knn._shapes;
    knots float8[] := '{}';
    levels float8[] := '{}';
    slopes float8[] := '{}';
    x float8[];
    y float8[];
    slope float8;
    feature record;
BEGIN
    shapes.slots := '{}';
    FOR output IN first .. last LOOP
        FOR feature IN
            SELECT nth::integer, own FROM jsonb_array_elements(stored -> 'values') WITH ORDINALITY f (own, nth)
        LOOP
            y := knn._floats(feature.own -> output);
            IF feature.nth > numbers THEN
                IF output = first THEN  -- After the codes comes a slot for every other label.
                    shapes.slots := shapes.slots || (
                        SELECT jsonb_object_agg(concat(feature.nth - numbers, ' ' || code), cardinality(levels) + place)
                        FROM jsonb_array_elements_text((stored -> 'codes' -> feature.nth - numbers - 1) || '[null]')
                        WITH ORDINALITY c (code, place));
                END IF;
                levels := levels || y;
                slopes := slopes || array_fill(0::float8, ARRAY[cardinality(y)]);
                CONTINUE;
            END IF;
            x := knn._floats(stored -> 'knots' -> feature.nth - 1);
            FOR i IN 0 .. knn._stride() - 1 LOOP
                slope := coalesce((y[i + 1] - y[i]) / (x[i + 1] - x[i]), 0);
                slopes := slopes || slope;
                levels := levels || CASE WHEN i = knn._stride() - 1 THEN y[cardinality(y)]
                    ELSE y[greatest(least(i, cardinality(x)), 1)] - slope * coalesce(x[i], 0) END;
                IF output = first THEN
                    knots := knots || coalesce(x[i + 1], 'Infinity');
                END IF;
            END LOOP;
        END LOOP;
    END LOOP;
    SELECT knots, levels, slopes, greatest(cardinality(levels) / greatest(last - first + 1, 1), 1),
           knn._floats(stored -> 'intercepts'),
           knn._floats(stored -> 'units'), translate(stored ->> 'relative', '[]', '{}'), stored -> 'classes'
    INTO shapes.knots, shapes.levels, shapes.slopes, shapes.width, shapes.intercepts, shapes.units, shapes.relative,
         shapes.classes;
    RETURN shapes;
END $$;

-- The nth number's shape at x, in the output whose slots come after `shift`. Moved off zero, x cannot underflow.
CREATE OR REPLACE FUNCTION knn._at_number(
    x float8, nth integer, shift integer, knots float8[], levels float8[], slopes float8[]) RETURNS float8
IMMUTABLE PARALLEL SAFE
RETURN levels[shift + (knn._stride() * (nth - 1) + 1)
              + width_bucket(x, knots[knn._stride() * (nth - 1) + 1 : knn._stride() * nth])]
     + slopes[shift + (knn._stride() * (nth - 1) + 1)
              + width_bucket(x, knots[knn._stride() * (nth - 1) + 1 : knn._stride() * nth])] * (x + 1e-100::float8);

CREATE OR REPLACE FUNCTION knn._at_label(label text, nth integer, shift integer, slots jsonb, levels float8[])
RETURNS float8 STABLE PARALLEL SAFE
RETURN levels[shift + coalesce(slots -> (nth::text || ' ' || knn._code(label)::text), slots -> nth::text)::integer];

-- The additive model's outputs for a query.
CREATE OR REPLACE FUNCTION knn._scores(effects knn._shapes, q knn._point) RETURNS float8[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    scores float8[] := effects.intercepts;
    shift integer := 0;
BEGIN
    FOR output IN 1 .. cardinality(scores) LOOP
        FOR i IN 1 .. cardinality(effects.knots) / knn._stride() LOOP
            scores[output] := scores[output] + CASE
                WHEN q.given[i] IS NULL THEN effects.levels[shift + knn._stride() * i]
                ELSE knn._at_number(q.given[i], i, shift, effects.knots, effects.levels, effects.slopes) END;
        END LOOP;
        FOR i IN 1 .. coalesce(cardinality(q.labels), 0) LOOP
            scores[output] := scores[output] + knn._at_label(q.labels[i], i, shift, effects.slots, effects.levels);
        END LOOP;
        shift := shift + effects.width;
    END LOOP;
    RETURN scores;
END $$;

-- Each neighbour's amount for the nth target, had it the query's features. `scores` has a row for each neighbour.
CREATE OR REPLACE FUNCTION knn._adjusted_amounts(
    effects knn._shapes, nth integer, asked float8[], scores float8[], amounts text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    amount float8;
    change float8;
BEGIN
    FOR i IN 1 .. cardinality(amounts) LOOP
        amount := knn._float(amounts[i]::numeric);
        change := asked[nth] * effects.units[nth] - scores[i][nth] * effects.units[nth];
        amounts[i] := CASE WHEN NOT effects.relative[nth] THEN amount + change
                           WHEN abs(amount) < 1e-300 THEN 0  -- Or the product could underflow.
                           ELSE amount * exp(least(greatest(change, -50), 50)) END;
    END LOOP;
    RETURN amounts;
END $$;

-- Kish's effective sample size: how many equal votes would give a mean of the same variance.
CREATE OR REPLACE FUNCTION knn._effective_vote_count(votes float8[]) RETURNS float8
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
BEGIN
    RETURN (SELECT sum(vote) ^ 2 / nullif(sum(vote * vote), 0) FROM unnest(votes) vote);
END $$;

-- A class gets the query's chance of it, times how often the neighbours have it over how often they should.
-- Its neighbours share that. A class without a shape gets its plain share of the vote.
CREATE OR REPLACE FUNCTION knn._adjusted_votes(
    effects knn._shapes, nth integer, asked float8[], scores float8[], labels text[], votes float8[]) RETURNS float8[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    codes bigint[] := translate(effects.classes ->> nth - 1, '[]', '{}');
    start integer := 0;     -- The outputs of the targets before. A target's first class has none: its score is 0.
    observed float8[] := array_fill(0, ARRAY[cardinality(codes)]);
    expected float8[] := observed;
    chances float8[];
    classes integer[];
    total float8;
    scale float8;
    top float8;
    odds float8;
BEGIN
    FOR j IN 0 .. nth - 2 LOOP
        start := start + jsonb_array_length(effects.classes -> j) - 1;
    END LOOP;
    -- The votes then add up to the number of equal ones that would be as sure.
    total := knn._effective_vote_count(votes);
    scale := total / (SELECT sum(vote) FROM unnest(votes) vote);
    scores := scores || asked;
    FOR i IN 1 .. cardinality(votes) + 1 LOOP
        top := 0;
        odds := 0;
        FOR c IN 2 .. cardinality(codes) LOOP
            top := greatest(top, scores[i][start + c - 1]);
        END LOOP;
        FOR c IN 1 .. cardinality(codes) LOOP
            chances[c] := exp(greatest(CASE c WHEN 1 THEN 0 ELSE scores[i][start + c - 1] END - top, -50));
            odds := odds + chances[c];
        END LOOP;
        EXIT WHEN i > cardinality(votes);
        votes[i] := votes[i] * scale;
        classes[i] := array_position(codes, knn._code(labels[i]));
        FOR c IN 1 .. cardinality(codes) LOOP
            expected[c] := expected[c] + votes[i] * chances[c] / odds;
            observed[c] := observed[c] + CASE c WHEN classes[i] THEN votes[i] ELSE 0 END;
        END LOOP;
    END LOOP;
    FOR i IN 1 .. cardinality(votes) LOOP
        CONTINUE WHEN votes[i] = 0;
        votes[i] := votes[i] * coalesce(
            chances[classes[i]] / odds * (observed[classes[i]] + 1) / (expected[classes[i]] + 1) / observed[classes[i]],
            1 / total);
    END LOOP;
    RETURN votes;
END $$;
