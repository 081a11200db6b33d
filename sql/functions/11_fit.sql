-- Fitting the plain scalings, and what follows from a fit.

CREATE OR REPLACE FUNCTION knn._space_of(recipe jsonb, scaling jsonb) RETURNS knn._space
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    space knn._space;
    shapes knn._shapes;
BEGIN
    SELECT array_agg(f.name), array_agg(f.kind),
           array_agg(CASE WHEN f.kind <> 'number' AND f.spec ->> 'form' = 'real' THEN 'number'
               ELSE f.spec ->> 'form' END),
           array_agg(f.place), array_agg(f.dims), array_agg(f.weight), array_agg((f.scaling).logged),
           coalesce(array_agg(knn._off_zero(n.centre, n.factor)) FILTER (WHERE n.factor IS NOT NULL), '{}'),
           coalesce(array_agg(n.factor) FILTER (WHERE n.factor IS NOT NULL), '{}')
    INTO space.names, space.kinds, space.forms, space.places, space.dims, space.weights, space.logged,
         space.centre, space.factor
    FROM knn._features(recipe) WITH ORDINALITY f, LATERAL (
        SELECT (_space_of.scaling -> 'centre' -> f.ordinality::integer - 1)::float8,
               f.weight / (_space_of.scaling -> 'scale' -> f.ordinality::integer - 1)::float8) n (centre, factor);
    IF knn._imputes(recipe) THEN
        space.mean := knn._floats(scaling -> 'mean');
        space.mean_vector := knn._floats(scaling -> 'mean_vector');
    END IF;
    space.place := (SELECT nth FROM knn._features(recipe) WHERE coordinate = 1);
    IF knn._is_learned(recipe) THEN
        shapes := knn._shapes_of(scaling -> 'shapes', 0, 0);
        SELECT shapes.knots, shapes.levels, shapes.slopes, shapes.slots
        INTO space.knots, space.levels, space.slopes, space.slots;
        FOR i IN 1 .. coalesce(least(cardinality(space.mean), space.place - 1), 0) * knn._imputes(recipe)::integer LOOP
            space.mean[i] := space.levels[knn._stride() * i];
        END LOOP;
    END IF;
    IF recipe -> 'before' <> '[]' THEN
        space.before := ARRAY[recipe #>> '{before, 0, name}', recipe #>> '{before, 0, form}'];
    END IF;
    space.model := recipe ->> 'name';
    space.cosine := (knn._metric(recipe)).cosine;
    space.sized := knn._is_sized(recipe);
    RETURN space;
END $$;

CREATE OR REPLACE FUNCTION knn._sketcher_of(recipe jsonb, fit knn._fit) RETURNS knn._sketcher
LANGUAGE plpgsql STABLE AS $$
DECLARE
    space knn._space := knn._space_of(recipe, fit.scaling);
    half boolean := fit.sketching -> 'half';
    s knn._sketcher;
    f record;
    nth integer := 0;
    differing float8 := 0;  -- In how many dimensions two rows can differ. Of a category's slots, only two can.
BEGIN
    SELECT power, cosine, knn._is_lone(recipe) INTO s.p, s.cosine, s.lone FROM knn._metric(recipe);
    s.vocabulary := translate(fit.sketching ->> 'vocabulary', '[]', '{}');
    s.known := knn._floats(fit.sketching -> 'known');
    s.spare := knn._floats(fit.sketching -> 'spare');
    s.origin := knn._floats(fit.sketching -> 'origin');
    s.factor := space.factor;
    s.centre := space.centre;
    s.place := space.place;
    IF s.place IS NOT NULL THEN  -- No p-norm of its three dimensions may exceed their straight line.
        s.factor := s.factor[: s.place - 1] || array_fill(s.factor[s.place] * 3 ^ least(0, 0.5 - 1 / s.p), '{3}')
            || s.factor[s.place + 2 :];
        s.centre := s.centre[: s.place] || s.centre[s.place :];
        differing := 1;
    END IF;
    s.dims := coalesce(cardinality(fit.basis) + 1, least(cardinality(s.origin), 1900));
    FOR f IN SELECT * FROM knn._features(recipe) WITH ORDINALITY LOOP
        differing := differing + CASE f.kind WHEN 'number' THEN 1 WHEN 'category' THEN 2 ELSE s.dims END;
        CONTINUE WHEN f.ordinality <= cardinality(space.factor);
        IF f.kind <> 'vector' THEN
            nth := nth + 1;
            f.dims := s.known[nth] + s.spare[nth];
        END IF;
        -- Two categories then differ by 1 under any metric.
        f.weight := f.weight * CASE f.kind WHEN 'category' THEN 0.5::float8 ^ (1 / s.p) ELSE 1 END;
        s.factor := s.factor || array_fill(f.weight, ARRAY[f.dims]);
        s.centre := s.centre || array_fill(knn._off_zero(0, f.weight), ARRAY[f.dims]);
    END LOOP;
    differing := least(differing, s.dims);
    s.largest := CASE WHEN half THEN 65000 ELSE 1e18 END;
    s.per_length := CASE WHEN half THEN 1.5e-3 WHEN fit.basis IS NOT NULL THEN 5e-4 ELSE 2::float8 ^ -21 END;
    s.stretch_l1 := differing ^ (1 - 1 / s.p) * (1 + 3 * s.per_length + 2::float8 ^ -22 * s.dims);
    s.stretch := s.stretch_l1 / differing ^ least(1 - 1 / s.p, 0.5);
    -- The smallest float16 values lie far apart, and a lone vector is brought to unit length in float32.
    s.floor := 1e-18 + 2::float8 ^ -48 * ((SELECT sum(abs(x)) FROM unnest(s.origin) x) + s.cosine::integer)
        + 2e-6 * (half OR s.lone AND s.cosine)::integer;
    RETURN s;
END $$;

-- What a model's code must know of its fit. Unlike the fit, this is public.
CREATE OR REPLACE FUNCTION knn._layout_of(
    source oid, fit_id uuid, side text, fit knn._fit, space knn._space, sketcher knn._sketcher)
RETURNS jsonb STABLE
RETURN jsonb_build_object(
    'fit_id', fit_id,
    'side', side,
    'table_owner', (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = source),
    'sketch', CASE WHEN (fit.sketching -> 'half')::boolean THEN 'halfvec' ELSE 'vector' END,
    'dims', coalesce(sketcher.dims, 1),
    -- Nothing is lost in a sketch but rounding.
    'faithful', coalesce((fit.sketching -> 'lossless')::boolean AND fit.basis IS NULL
                         AND sketcher.dims = cardinality(sketcher.factor), false),
    'steep', coalesce(1e42 < ANY (space.factor), false));

CREATE OR REPLACE FUNCTION knn._needs_rows(recipe jsonb) RETURNS boolean STABLE
RETURN EXISTS (
    SELECT FROM knn._features(recipe) f WHERE f.kind IN ('number', 'vector') AND (f.scaling).name <> 'pinned'
      AND ((f.scaling).needs_rows OR knn._imputes(recipe)));

-- Whether the model was exported with its fit, which no refresh changes.
CREATE OR REPLACE FUNCTION knn._is_pinned(recipe jsonb) RETURNS boolean IMMUTABLE RETURN recipe @> '{"pinned": true}';

-- As scikit-learn's scalers do, on the complete rows or, when imputing, on each value that is present.
-- NULL if it needs rows and there are none.
CREATE OR REPLACE FUNCTION knn._fit_scaling(recipe jsonb) RETURNS jsonb
LANGUAGE plpgsql VOLATILE SET extra_float_digits = 1 SET jit = off AS $$
DECLARE
    parts jsonb := knn._sql_row(recipe);
    query text := format('SELECT count(*), ARRAY[%%s]::float8[], %%s FROM %s WHERE %s',
        replace(parts ->> 'rows', '%', '%%'), replace(parts ->> 'usable', '%', '%%'));
    values_of text[] := ARRAY(
        SELECT format(CASE WHEN (f.scaling).logged THEN 'knn._log(nullif(%s, ''NaN''))' ELSE 'nullif(%s, ''NaN'')' END,
                      parts -> 'features' ->> f.nth - 1)
        FROM knn._features(recipe) f WHERE f.kind = 'number');
    counted bigint;
    means float8[];
    mean_vector real[];
    fitted float8[];
    unused real[];
    place integer := (SELECT nth FROM knn._features(recipe) WHERE coordinate = 1);
    middle float8[];
BEGIN
    EXECUTE format(query, (SELECT string_agg(format('avg(%s)', x), ', ') FROM unnest(values_of) x), (
        SELECT coalesce(string_agg(CASE WHEN knn._imputes(recipe) THEN format(
            'coalesce(knn._mean(%s)::real[], array_fill(0::real, ARRAY[%s]))',
            parts -> 'features' ->> f.ordinality::integer - 1, f.dims)
            ELSE format('array_fill(0::real, ARRAY[%s])', f.dims) END, ' || '), '''{}''::real[]')
        FROM knn._features(recipe) WITH ORDINALITY f WHERE f.kind = 'vector'))
    INTO counted, means, mean_vector;
    IF counted = 0 AND knn._needs_rows(recipe) THEN
        RETURN NULL;
    END IF;
    EXECUTE format(query, (
        SELECT string_agg(knn._fill(
            format('ARRAY[%s, %s, {mean} + avg({x}), stddev_pop({x}), max({x}) - min({x})]::float8[]',
                (f.scaling).centre, (f.scaling).scale),
            jsonb_build_object('mean', m.mean, 'x', format('%s - %s', values_of[f.nth], m.mean))), ', ')
        FROM knn._features(recipe) f, knn._sql_float(coalesce(means[f.nth], 0)) m (mean)
        WHERE f.kind = 'number'), 'NULL')
    INTO counted, fitted, unused;
    IF place IS NOT NULL THEN  -- As a number's mean and deviation, of the points in space.
        EXECUTE format('
            SELECT ARRAY[atan2d(avg(p[3]), sqrt(avg(p[1]) ^ 2 + avg(p[2]) ^ 2)), atan2d(avg(p[2]), avg(p[1])),
                         sqrt(var_pop(p[1]) + var_pop(p[2]) + var_pop(p[3]))]
            FROM (SELECT knn._in_space(%s, %s) FROM %s WHERE %s OFFSET 0) points (p)',
            values_of[place], values_of[place + 1], parts ->> 'rows', parts ->> 'usable') INTO middle;
        FOR j IN place .. place + 1 LOOP
            fitted[j][1] := 0;
            fitted[j][2] := CASE WHEN middle[3] > 1e-6 AND recipe #>> '{features, -1, scaling}' <> 'none'
                                 THEN middle[3] ELSE 1 END;
            fitted[j][3] := middle[j - place + 1];
            fitted[j][5] := 1;
        END LOOP;
    END IF;
    RETURN (
        SELECT jsonb_build_object(
            'centre', coalesce(jsonb_agg(coalesce(pin.centre, fitted[j][1], 0)), '[]'),
            -- A spread that is no more than the rounding of the values is no spread.
            'scale', coalesce(jsonb_agg(coalesce(pin.scale, CASE
                WHEN fitted[j][5] > 0 AND fitted[j][2] >= greatest(1e-150, 2::float8 ^ -50 * abs(fitted[j][1]))
                THEN fitted[j][2] ELSE 1 END)), '[]'),
            'mean', coalesce(jsonb_agg(coalesce(pin.centre, fitted[j][3], 0)), '[]'),
            'deviation', coalesce(jsonb_agg(
                coalesce(pin.scale, CASE WHEN fitted[j][5] > 0 THEN fitted[j][4] ELSE 0 END)), '[]'),
            'mean_vector', mean_vector::float8[])
        FROM (SELECT nth, (spec #>> '{pin, centre}')::float8, (spec #>> '{pin, scale}')::float8
              FROM knn._features(recipe) WHERE kind = 'number') pin (j, centre, scale));
END $$;

-- As Python's Encoding.fit, on some of the rows: each label has a slot, or else the commonest do and the rest share.
CREATE OR REPLACE FUNCTION knn._fit_sketching(recipe jsonb) RETURNS jsonb
LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    parts jsonb := knn._sql_row(recipe);
    lossless boolean := NOT recipe @> '{"location": true}' OR knn._is_on_globe(recipe);
    dims integer := (recipe @> '{"location": true}')::integer;
    vocabulary bigint[] := '{}';
    known integer[] := '{}';
    spare integer[] := '{}';
    codes bigint[];
    shared integer;
    f record;
BEGIN
    FOR f IN SELECT * FROM knn._features(recipe) WITH ORDINALITY LOOP
        IF f.kind NOT IN ('category', 'tags') OR (f.scaling).learned THEN
            dims := dims + f.dims;
            CONTINUE;
        END IF;
        EXECUTE format('
            SELECT ARRAY(SELECT knn._code(label) FROM (SELECT %s FROM %s WHERE %s LIMIT 20000) given (label)
                         GROUP BY label ORDER BY count(*) DESC, 1 LIMIT 32)',
            format(CASE f.kind WHEN 'tags' THEN 'unnest(%s)' ELSE '%s' END,
                parts -> 'features' ->> f.ordinality::integer - 1), parts ->> 'rows', parts ->> 'usable') INTO codes;
        lossless := lossless AND cardinality(codes) BETWEEN 1 AND 31;
        shared := CASE WHEN codes = '{}' OR cardinality(codes) = 32 AND f.kind = 'category' THEN 16 ELSE 1 END;
        codes := ARRAY(SELECT unnest(codes[: 32 - shared]) ORDER BY 1);
        SELECT vocabulary || codes, known || cardinality(codes), spare || shared, dims + cardinality(codes) + shared
        INTO vocabulary, known, spare, dims;
    END LOOP;
    RETURN jsonb_build_object('vocabulary', vocabulary, 'known', known, 'spare', spare, 'lossless', lossless,
        'half', false, 'origin', array_fill(0, ARRAY[least(dims, 16000)]));
END $$;

-- The fit with a new scaling, unless it is pinned. The shapes, the basis and the graph's efforts stay: only Python can
-- fit them. So do the vocabularies, once they have labels.
CREATE OR REPLACE FUNCTION knn._refit(recipe jsonb, fit knn._fit) RETURNS knn._fit
LANGUAGE plpgsql VOLATILE SET extra_float_digits = 1 AS $$
DECLARE
    space knn._space;
    origin float8[];
BEGIN
    IF knn._is_pinned(recipe) THEN
        PERFORM knn._pin_is_gone(recipe) WHERE fit.scaling IS NULL;
    ELSIF recipe -> 'class_weight' = '{}' AND fit.class_weights IS NULL THEN
        PERFORM knn._fail('55000', format('The class weights of model "%s" were data, and are gone', recipe ->> 'name'),
            'Create it again.');
    ELSIF NOT knn._has_shapes(recipe) THEN
        fit.scaling := knn._fit_scaling(recipe);
    ELSIF fit.scaling -> 'shapes' <> 'null' THEN
        fit.scaling := fit.scaling || coalesce(knn._fit_scaling(recipe), '{}')
            - CASE WHEN knn._is_learned(recipe) THEN '{centre, scale}'::text[] ELSE '{}' END;
    ELSE
        PERFORM knn._fail('55000', format('The shapes of model "%s" were data, and are gone', recipe ->> 'name'),
            'Only Python can fit them: run knn-pg refresh.');
    END IF;
    IF recipe ->> 'class_weight' = 'balanced' AND NOT knn._is_pinned(recipe) THEN
        fit.class_weights := knn._balanced(recipe);
    END IF;
    IF fit.sketching IS NULL OR fit.basis IS NULL AND NOT fit.sketching ? 'graph'
       AND 0 = ANY (knn._floats(fit.sketching -> 'known')) THEN
        fit.sketching := knn._fit_sketching(recipe);
    END IF;
    space := knn._space_of(recipe, fit.scaling);
    IF NOT space.cosine AND space.levels IS NULL THEN  -- Centred, or timestamps would collapse in float32.
        origin := knn._floats(fit.sketching -> 'origin');
        FOR j IN 1 .. coalesce(space.place - 1, cardinality(space.factor)) LOOP
            origin[j] := greatest(least(
                ((fit.scaling -> 'mean' -> j - 1)::float8 - space.centre[j]) * space.factor[j], 1e15), -1e15);
        END LOOP;
        fit.sketching := jsonb_set(fit.sketching, '{origin}', to_jsonb(origin));
    END IF;
    RETURN fit;
END $$;

CREATE OR REPLACE FUNCTION knn._pin_is_gone(recipe jsonb) RETURNS boolean STABLE
RETURN knn._fail('55000', format('The pinned fit of model "%s" was data, and is gone', recipe ->> 'name'),
    'Apply its export again.');
