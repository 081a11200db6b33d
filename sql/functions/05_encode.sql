-- From a query to a point, and from a point to its sketch.

-- `asker` is the key of the row that the query is, if it is one.
CREATE OR REPLACE FUNCTION knn._point_of(space knn._space, query jsonb, embedding real[], asker text)
RETURNS knn._point LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := space.names;
    forms text[] := space.forms;
    factor float8[] := space.factor;
    by_name boolean := jsonb_typeof(query) = 'object';
    learned boolean := space.levels IS NOT NULL;
    value jsonb;
    number float8;
    vector real[];
    numbers float8[];
    given float8[];
    moment float8;
    exact_moment numeric;
    labels text[];
    tags jsonb;
    components float8[];
    square float8 := 0;
    largest float8 := 0;
    imputed integer := 0;
BEGIN
    IF embedding IS NOT NULL OR by_name IS NOT TRUE THEN
        query := knn._checked(space, query, embedding);
        by_name := jsonb_typeof(query) = 'object';
    END IF;
    FOR i IN 1 .. cardinality(names) LOOP
        value := CASE WHEN by_name THEN query -> names[i] ELSE query -> space.places[i] END;
        IF value IS NULL THEN
            PERFORM knn._fail('22023', format('The query lacks feature "%s"', names[i]),
                format('Model "%s" needs: %s.', space.model, array_to_string(names, ', ')));
        ELSIF i <= cardinality(factor) THEN
            IF learned AND space.kinds[i] = 'category' THEN
                labels := array_append(labels, knn._label(value, forms[i], names[i]));
                number := knn._at_label(labels[cardinality(labels)], cardinality(labels), 0, space.slots, space.levels);
            ELSE
                number := CASE WHEN jsonb_typeof(value) = 'number' AND forms[i] <> 'real' AND value < '1e100'
                               AND value > '-1e100' THEN knn._float(value::numeric)
                               ELSE knn._number(value, forms[i], names[i]) END;
                given[i] := number;
                -- Branches, since each transaction sets up the whole of every expression that it reaches.
                IF number IS NULL THEN
                    number := coalesce(space.mean[i], knn._lacking(asker, names[i]));
                    imputed := imputed + 1;
                ELSIF space.logged[i] THEN
                    number := knn._log(number);
                ELSIF learned THEN
                    number := knn._at_number(number, i, 0, space.knots, space.levels, space.slopes);
                END IF;
            END IF;
            numbers[i] := knn._off_zero(number, factor[i]);
            IF space.cosine THEN
                largest := greatest(largest, abs((numbers[i] - space.centre[i]) * factor[i]));
                FOR j IN 1 .. CASE WHEN i = cardinality(factor) THEN i ELSE 0 END LOOP
                    number := knn._tamed((numbers[j] - space.centre[j]) * factor[j], largest);
                    square := square + number * number;
                END LOOP;
            END IF;
        ELSIF space.kinds[i] = 'category' THEN
            labels := array_append(labels, knn._label(value, forms[i], names[i]));
            square := square + space.weights[i] * space.weights[i] * 0.5;
        ELSIF space.kinds[i] = 'tags' THEN
            IF jsonb_typeof(value) NOT IN ('array', 'null') THEN
                PERFORM knn._unfit(names[i], value, 'Give a list of tags.');
            END IF;
            value := to_jsonb(array_remove(ARRAY(
                SELECT DISTINCT knn._label(tag, forms[i], names[i])
                FROM jsonb_path_query(value, 'strict $.** ? (@.type() != "array")') tag), NULL));
            tags := coalesce(tags, '[]') || jsonb_build_array(value);
            square := square + space.weights[i] * space.weights[i];
        ELSIF space.kinds[i] = 'vector' THEN
            vector := coalesce(embedding, knn._components_in(value, names[i]));
            IF vector IS NULL THEN
                vector := (space.mean_vector[coalesce(cardinality(components), 0) + 1 :])[: space.dims[i]];
                PERFORM knn._lacking(asker, names[i]) WHERE vector IS NULL;
                imputed := imputed + 1;
            END IF;
            components := components || knn._components(vector, space.dims[i], cardinality(names) > 1, names[i]);
            IF space.cosine THEN
                square := square + space.weights[i] * space.weights[i] * (
                    SELECT sum(x * x)
                    FROM (SELECT unnest(components[cardinality(components) - space.dims[i] + 1 :])) own (x));
            END IF;
        ELSE
            PERFORM knn._unknown('kind of feature', space.kinds[i]);
        END IF;
    END LOOP;
    IF space.place IS NOT NULL THEN
        IF (abs(given[space.place]) <= 90 AND abs(given[space.place + 1]) <= 180) IS NOT TRUE THEN
            imputed := imputed + num_nonnulls(given[space.place], given[space.place + 1]);
            given[space.place : space.place + 1] := '{NULL, NULL}';
        END IF;
        FOR i IN space.place .. space.place + 1 LOOP
            numbers[i] := coalesce(given[i], space.mean[i], knn._lacking(asker, 'location'));
        END LOOP;
    END IF;
    IF imputed > 0 THEN
        PERFORM knn._fail('22023', format('%s has no value at all', knn._asker(asker)),
            'Give a value for at least one feature.')
        WHERE imputed = cardinality(array_positions(space.kinds, 'number') || array_positions(space.kinds, 'vector'))
          AND coalesce(cardinality(array_remove(labels, NULL)), 0) = 0 AND coalesce(tags <@ '[[]]', true);
    END IF;
    IF space.before IS NOT NULL THEN
        moment := knn._number(query -> space.before[1], space.before[2], space.before[1]);
        PERFORM knn._fail('22023', format('%s has no value for "%s", which its neighbours must come before',
            knn._asker(asker), space.before[1]), 'Give it one, by name.') WHERE moment IS NULL;
        exact_moment := knn._parse_exact_number(query -> space.before[1], space.before[2]);
    END IF;
    RETURN (numbers, labels, tags, components, square, space.centre, factor, space.mean, space.mean_vector,
        space.sized, given, moment, space.knots, space.levels, space.slopes, space.slots, exact_moment)::knn._point;
END $$;

-- A query that is not simply an object, brought into a form that holds one value for each feature.
CREATE OR REPLACE FUNCTION knn._checked(space knn._space, query jsonb, embedding real[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    vectors integer[] := array_positions(space.kinds, 'vector');
BEGIN
    IF embedding IS NOT NULL THEN
        IF cardinality(vectors) <> 1 OR jsonb_typeof(query) <> 'object' THEN
            PERFORM knn._fail('22023', 'An embedding needs a model with one vector feature, and the others by name',
                'Pass the whole query as a JSON object instead.');
        END IF;
        RETURN coalesce(query, '{}') || jsonb_build_object(space.names[vectors[1]], NULL);
    ELSIF space.kinds IN ('{vector}', '{tags}') AND jsonb_typeof(query) = 'array'
          AND jsonb_typeof(query -> 0) IS DISTINCT FROM 'array' AND NOT starts_with(coalesce(query ->> 0, ''), '[')
          AND query <> '[null]' THEN
        RETURN jsonb_build_array(query);
    ELSIF jsonb_typeof(query) IS DISTINCT FROM 'array' THEN
        PERFORM knn._fail('22023', format('A query cannot be %s', coalesce(left(query::text, 60), 'NULL')),
            'Give an object of features by name, or an array of them in order.');
    ELSIF jsonb_array_length(query) <> cardinality(space.names) THEN
        PERFORM knn._fail('22023',
            format('The query has %s values, but model "%s" has %s features',
                jsonb_array_length(query), space.model, cardinality(space.names)),
            format('Give them in this order: %s.', (
                SELECT string_agg(name, ', ' ORDER BY place) FROM unnest(space.names, space.places) f (name, place))));
    END IF;
    RETURN (query);
END $$;

CREATE OR REPLACE FUNCTION knn._asker(key text) RETURNS text IMMUTABLE RETURN coalesce('Row ' || key, 'The query');

CREATE OR REPLACE FUNCTION knn._lacking(asker text, feature text) RETURNS float8
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN knn._fail('22023',
        format('%s has no value for feature "%s" (it is NULL, NaN, infinite or out of range)',
            knn._asker(asker), feature),
        'Give it one, or create the model with the option missing set to impute.');
END $$;

CREATE OR REPLACE FUNCTION knn._components(vector real[], dims integer, unit boolean, feature text) RETURNS float8[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF cardinality(vector) <> dims OR array_ndims(vector) <> 1 THEN
        PERFORM knn._fail('22023',
            format('Feature "%s" has %s dimensions, but the query has %s', feature, dims, cardinality(vector)),
            'Give one vector, from the same embedding model as the table''s.');
    ELSIF ('Infinity' > ALL (vector) AND '-Infinity' < ALL (vector)) IS NOT TRUE THEN
        PERFORM knn._fail('22023', format('The vector for feature "%s" holds NaN, NULL or infinity', feature),
            'Give finite numbers only.');
    END IF;
    RETURN CASE WHEN unit THEN knn._unit(vector) ELSE vector::float8[] END;
END $$;

-- How much of the slots of the nth vocabulary some labels fill. Together they have unit length.
-- Under cosine the empty set has a tag of its own. Otherwise it is zero, which gives a lower bound of its distances.
CREATE OR REPLACE FUNCTION knn._slots(sketcher knn._sketcher, nth integer, start integer, labels text[])
RETURNS float8[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    known bigint[] := sketcher.vocabulary[start + 1 : start + sketcher.known[nth]];
    slots float8[] := array_fill(0, ARRAY[sketcher.known[nth] + sketcher.spare[nth]]);
    label text;
    code bigint;
    slot integer;
BEGIN
    FOREACH label IN ARRAY CASE WHEN labels = '{}' AND sketcher.cosine THEN ARRAY[NULL] ELSE labels END LOOP
        code := knn._code(label);
        slot := coalesce(array_position(known, code),
            cardinality(known) + 1 + (code & 2147483647) % sketcher.spare[nth]);
        slots[slot] := slots[slot] + 1;
    END LOOP;
    FOR i IN 1 .. CASE WHEN cardinality(labels) > 1 THEN cardinality(slots) ELSE 0 END LOOP
        slots[i] := sign(slots[i]) * slots[i] ^ (1 / sketcher.p) / sqrt(cardinality(labels));
    END LOOP;
    RETURN slots;
END $$;

-- Clamping only shortens distances, and keeps their squares within float32.
CREATE OR REPLACE FUNCTION knn._encoded(x float8, centre float8, factor float8, length float8, origin float8)
RETURNS float8 IMMUTABLE RETURN greatest(least((x - centre) * factor / length - origin, 1e15::float8), -1e15::float8);

-- A point as one plain vector.
CREATE OR REPLACE FUNCTION knn._encode(
    sketcher knn._sketcher, numbers float8[], labels text[], tags jsonb, components float8[]) RETURNS float8[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    centre float8[] := sketcher.centre;
    factor float8[] := sketcher.factor;
    origin float8[] := sketcher.origin;
    x float8[] := numbers;
    start integer := 0;
    length float8 := 1;
BEGIN
    IF sketcher.place IS NOT NULL THEN
        x := x[: sketcher.place - 1] || knn._in_space(x[sketcher.place], x[sketcher.place + 1])
            || x[sketcher.place + 2 :];
    END IF;
    FOR nth IN 1 .. cardinality(sketcher.known) LOOP
        x := x || knn._slots(sketcher, nth, start, CASE WHEN nth <= cardinality(labels) THEN labels[nth:nth]
            ELSE ARRAY(SELECT jsonb_array_elements_text(tags -> nth - 1 - coalesce(cardinality(labels), 0))) END);
        start := start + sketcher.known[nth];
    END LOOP;
    x := x || components;
    IF sketcher.cosine THEN
        length := 0;
        FOR i IN 1 .. cardinality(x) LOOP
            length := length + knn._clamped((x[i] - centre[i]) * factor[i]) ^ 2;
        END LOOP;
        IF length > 1e283 THEN
            x := ARRAY(SELECT knn._tamed((unnest(x) - unnest(centre)) * unnest(factor), 1e143));
            SELECT sum(y * y), array_agg(0), array_agg(1) INTO length, centre, factor FROM unnest(x) y;
        END IF;
        length := CASE WHEN length < 1e-180 THEN 1e50 ELSE sqrt(length) END;
    END IF;
    x := x[: cardinality(origin)];
    FOR i IN 1 .. cardinality(x) LOOP
        x[i] := knn._encoded(x[i], centre[i], factor[i], length, origin[i]);
    END LOOP;
    RETURN x;
END $$;

-- That vector itself or, with a basis, its main components and the length of the rest.
CREATE OR REPLACE FUNCTION knn._sketch(
    sketcher knn._sketcher, basis knn._vector[], numbers float8[], labels text[], tags jsonb, components float8[])
RETURNS float8[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    whole knn._vector;
    kept float8[];
    shrink float8;
BEGIN
    IF basis IS NULL THEN
        RETURN (knn._encode(sketcher, numbers, labels, tags, components))[: sketcher.dims];
    ELSIF sketcher.lone THEN
        whole := components::knn._vector;
        whole := knn._minus(CASE WHEN sketcher.cosine THEN knn._direction(whole) ELSE whole END,
            sketcher.origin::knn._vector);
    END IF;
    IF (knn._length(whole) < 1e15) IS NOT TRUE THEN  -- There is something to scale or clamp, which pgvector cannot do.
        whole := knn._encode(sketcher, numbers, labels, tags, components)::knn._vector;
    END IF;
    kept := ARRAY(SELECT knn._dot(unnest(basis), whole));
    -- Without the thousandth, that length would be the root of a rounding error.
    kept := kept || sqrt(greatest(knn._length(whole) ^ 2 * 1.001 - knn._length(kept::knn._vector) ^ 2, 0));
    IF knn._length(whole) < sketcher.largest * 0.99 THEN
        RETURN kept;
    END IF;
    -- Pulled into a ball, which shortens distances and rounding errors alike.
    shrink := least(sketcher.largest / knn._length(kept::knn._vector), 1);
    RETURN ARRAY(SELECT unnest(kept) * shrink);
END $$;
