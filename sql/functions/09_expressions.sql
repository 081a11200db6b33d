-- SQL for a model's columns and distance. A row of its table goes by the alias _s, and the point by q.

CREATE OR REPLACE FUNCTION knn._sql_column(spec jsonb, alias text DEFAULT '_s') RETURNS text IMMUTABLE
RETURN alias || '.' || quote_ident(spec ->> 'name');

CREATE OR REPLACE FUNCTION knn._sql_float(x float8) RETURNS text STABLE RETURN format('%L::float8', knn._text(x));

-- Spelled the same in every session.
CREATE OR REPLACE FUNCTION knn._sql_text(spec jsonb, value text) RETURNS text STABLE
RETURN format(CASE WHEN spec ->> 'form' IN ('text', 'padded', 'caseless', 'uuid', 'bool')
                     OR knn._key_type(spec) IN ('bigint', 'numeric') THEN '%s::text' ELSE 'knn._text(%s)' END, value);

-- As text that is equal just where the values are.
CREATE OR REPLACE FUNCTION knn._sql_label(spec jsonb, value text) RETURNS text STABLE
RETURN CASE WHEN spec ->> 'form' IN ('number', 'real') THEN format('knn._digits(%s)', value)
            WHEN spec ->> 'form' = 'interval' THEN format('knn._text(justify_interval(%s))', value)
            WHEN spec ->> 'form' = 'caseless' THEN format('lower(%s::text)', value)
            ELSE knn._sql_text(spec, value) END || ' COLLATE "C"';

-- A prediction is spelled as the table spells it, so a citext class keeps its case.
CREATE OR REPLACE FUNCTION knn._sql_class(spec jsonb, value text) RETURNS text STABLE
RETURN CASE spec ->> 'form' WHEN 'caseless' THEN value || '::text COLLATE "C"' ELSE knn._sql_label(spec, value) END;

-- Integers and floats are written out: they are the usual case, and each call that is inlined takes time to plan.
CREATE OR REPLACE FUNCTION knn._sql_amount(spec jsonb) RETURNS text STABLE
RETURN format(CASE WHEN knn._key_type(spec) IN ('bigint', 'real', 'double precision') THEN '%s::float8'
                   ELSE 'knn._amount(%s)' END, knn._sql_column(spec));

CREATE OR REPLACE FUNCTION knn._sql_present(spec jsonb) RETURNS text STABLE
RETURN format(CASE WHEN knn._key_type(spec) IN ('bigint', 'real', 'double precision')
                   THEN 'abs(%s::float8) <= ''1e100'''
                   WHEN spec ->> 'form' IN ('number', 'date', 'timestamp', 'interval') THEN 'knn._present(%s)'
                   ELSE '%s IS NOT NULL' END, knn._sql_column(spec));

CREATE OR REPLACE FUNCTION knn._sql_amount_if(spec jsonb, present text) RETURNS text STABLE
RETURN format('CASE WHEN %s THEN %s ELSE ''NaN'' END', present, knn._sql_amount(spec));

-- A number's or a category's shape at the row's value, in the output of `shapes` whose slots come after `shift`.
CREATE OR REPLACE FUNCTION knn._sql_shape(spec jsonb, nth integer, shapes text, shift text) RETURNS text STABLE
RETURN CASE spec ->> 'kind'
    WHEN 'number' THEN format(E'CASE WHEN %s\nTHEN knn._at_number(%s, %s, %s, %5$s.knots, %5$s.levels, %5$s.slopes)\n'
        || 'ELSE %5$s.levels[%4$s + %6$s] END',
        knn._sql_present(spec), knn._sql_amount(spec), nth, shift, shapes, knn._stride() * nth)
    WHEN 'category' THEN format('knn._at_label(%s, %s, %s, %4$s.slots, %4$s.levels)',
        knn._sql_label(spec, knn._sql_column(spec)), nth, shift, shapes) END;

-- Whether the row meets the model's own filter.
CREATE OR REPLACE FUNCTION knn._sql_where(recipe jsonb) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF coalesce(recipe -> 'where', 'null') = 'null' THEN
        RETURN 'true';
    END IF;
    RETURN coalesce(
        '(' || knn._predicate(knn._source(recipe), recipe -> 'where', recipe -> 'where_columns') || ')', 'true');
END $$;

-- For a model that may be broken, or that the caller may not use.
CREATE OR REPLACE FUNCTION knn._sql_where_or(recipe jsonb, otherwise text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN knn._sql_where(recipe);
EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception THEN
    RETURN otherwise;
END $$;

-- Whether that filter looks into another table, whose changes nothing logs. The index then holds every row.
CREATE OR REPLACE FUNCTION knn._looks_outside(recipe jsonb) RETURNS boolean IMMUTABLE
RETURN jsonb_path_exists(recipe, 'lax $."where".** ? (exists(@."in"."table") || exists(@.not_in."table"))');

-- SQL for an array with the type of each date, timestamp and interval column, and NULL for the others.
CREATE OR REPLACE FUNCTION knn._sql_temporal_types(specs jsonb) RETURNS text STABLE
RETURN quote_literal(ARRAY(
    SELECT CASE WHEN spec ->> 'form' IN ('date', 'timestamp', 'interval') THEN spec ->> 'type' END
    FROM jsonb_array_elements(specs) spec)) || '::regtype[]';

-- Under same=, labels that rows share just where they may be neighbours.
CREATE OR REPLACE FUNCTION knn._sql_labels(recipe jsonb) RETURNS text STABLE
RETURN (SELECT 'ARRAY[' || string_agg(CASE
            WHEN spec ->> 'type' LIKE '%[]' THEN format('knn._text(%s) COLLATE "C"', knn._sql_column(spec))
            ELSE knn._sql_label(spec, knn._sql_column(spec)) END, ', ') || ']'
        FROM jsonb_array_elements(recipe -> 'same') spec);

-- The p-norm of some gaps, each with how often it occurs if that is not once.
CREATE OR REPLACE FUNCTION knn._sql_norm(gaps text[], counts text[], p float8) RETURNS text STABLE
RETURN (
    SELECT CASE WHEN cardinality(gaps) = 1 THEN format('abs(%s)', gaps[1])
        WHEN p = 1 THEN format('(%s)', string_agg(concat(n || ' * ', 'abs(', gap, ')'), E'\n+ '))
        WHEN p = 2 THEN format('sqrt(%s)', string_agg(concat(n || ' * ', '(', gap, E'\n    * ', gap, ')'), E'\n+ '))
        ELSE format(CASE p WHEN 'Infinity' THEN 'greatest(%s)' ELSE 'knn._norm(ARRAY[%s], %s)' END,
            string_agg(concat('abs(', gap, ')', ' * sign(' || n || ') * ' || n || ' ^ '
                || knn._sql_float(1 / p)), E',\n'),
            knn._sql_float(p)) END
    FROM unnest(gaps, counts) terms (gap, n));

-- Each feature, by kind. With `rough`, vectors are measured by pgvector, in float32.
-- With `steep`, the scaling could make a gap too large to square.
CREATE OR REPLACE FUNCTION knn._sql_features(recipe jsonb, rough boolean, steep boolean)
RETURNS TABLE (
    kind text,
    weight float8,
    needed text,    -- Whether the row has this value. NULL if it cannot lack it.
    given text,     -- Whether it has more than a NULL or an empty set.
    raw text,       -- The value, whatever the fit.
    hashed text,    -- Something that changes whenever it does.
    point text,     -- The value as a point has it: logged, imputed and, in a mix, at unit length.
    gap text,       -- The p-norm of its differences from q. It may be negative.
    dot text,       -- With `square`, for cosine.
    square text,
    lookup text,    -- What the last three need in the FROM list.
    axis boolean    -- Whether the point is one number.
) LANGUAGE plpgsql STABLE ROWS 10 AS $$
DECLARE
    metric record := knn._metric(recipe);
    p float8 := metric.power;
    mixed boolean := jsonb_array_length(recipe -> 'features') > 1;
    scaled text := '((%s - %s[%s]) * q.factor[%3$s])';
    own_numbers text[];
    asked_numbers text[];
    f record;
    col text;
    w text;
    w2 text;
    alias text;
    span text;
    latitude text;
    own text;
    asked text;
BEGIN
    FOR f IN SELECT * FROM knn._features(recipe) WITH ORDINALITY LOOP
        axis := f.kind = 'number' OR (f.scaling).learned;
        SELECT f.kind, f.weight, NULL, '', knn._sql_column(f.spec), knn._sql_float(f.weight),
               knn._sql_float(f.weight ^ 2), format('_%s%s', f.kind, f.nth)
        INTO kind, weight, needed, lookup, col, w, w2, alias;
        CASE kind
        WHEN 'number' THEN
            needed := CASE WHEN f.coordinate IS NULL THEN knn._sql_present(f.spec)
                ELSE format('(%s BETWEEN -90 AND 90 AND %s BETWEEN -180 AND 180)',
                    knn._sql_column(recipe -> 'features' -> -2), knn._sql_column(recipe -> 'features' -> -1)) END;
            given := needed;
            raw := knn._sql_amount_if(f.spec, needed);
            hashed := CASE WHEN knn._sql_amount(f.spec) LIKE 'knn.%' THEN raw ELSE knn._sql_amount(f.spec) END;
            point := format(CASE WHEN (f.scaling).logged THEN 'knn._log(%s)' ELSE '%s' END, knn._sql_amount(f.spec));
            IF knn._imputes(recipe) THEN
                point := format('CASE WHEN %s THEN %s ELSE q.mean[%s] END', needed, point, f.nth);
            END IF;
        WHEN 'category' THEN
            raw := knn._sql_label(f.spec, col);
            hashed := raw;
            given := raw || ' IS NOT NULL';
            point := raw;
            own := format('CASE WHEN %s IS DISTINCT FROM q.labels[%s]', raw, f.nth);
            square := knn._sql_float(f.weight ^ 2 * 0.5);
            gap := format('%s THEN %s ELSE 0 END', own, w);
            dot := format('%s THEN 0 ELSE %s END', own, square);
        WHEN 'tags' THEN
            own := format('SELECT DISTINCT %s FROM (SELECT unnest(%s)) _tags (tag) WHERE _tags.tag IS NOT NULL',
                knn._sql_label(f.spec, '_tags.tag'), col);
            raw := format('ARRAY(%s ORDER BY 1)', own);
            -- Under cosine, format 2 had another sketch for the empty set. Another hash makes reconciling replace it.
            hashed := format(CASE WHEN metric.cosine THEN 'nullif(%s::text, ''{}'')' ELSE '%s::text' END, raw);
            given := format('EXISTS (%s)', own);
            point := format('to_jsonb(ARRAY(%s))', own);
            -- An empty set takes the size of the other, and so counts as a disjoint one of that size.
            lookup := format(
                E',\nLATERAL (SELECT coalesce(nullif(count(*), 0), jsonb_array_length(q.tags -> %s))::float8,'
                || E'\n    count(*) FILTER (WHERE q.tags -> %1$s ? _own.tag)::float8,'
                || E'\n    coalesce(nullif(jsonb_array_length(q.tags -> %1$s), 0), count(*))::float8'
                || E'\n    FROM (%s) _own (tag)\n) %s (own, shared, asked)',
                f.nth - 1, own, alias);
            own := format('(%s / sqrt(greatest(%s.own, 1)))', w, alias);
            asked := format('(%s / sqrt(greatest(%s.asked, 1)))', w, alias);
            gap := knn._sql_norm(ARRAY[format('(%s - %s)', own, asked), own, asked], ARRAY[alias || '.shared',
                format('(%1$s.own - %1$s.shared)', alias), format('(%1$s.asked - %1$s.shared)', alias)], p);
            dot := format('%s * coalesce(%2$s.shared / sqrt(nullif(%2$s.own * %2$s.asked, 0)), 1)', w2, alias);
            square := w2;
        WHEN 'vector' THEN
            span := format('[%s:%s]', f.start + 1, f.start + f.dims);
            -- Asking for the length would fetch a long vector once more.
            needed := format('(%s IS NOT NULL AND (q.sized OR knn._dims(%1$s) = %s))', col, f.dims);
            given := needed;
            raw := format('CASE WHEN %s THEN %s::knn._vector END', needed, col);
            hashed := format('knn._bytes(%s::knn._vector)', col);
            own := CASE WHEN knn._imputes(recipe) THEN format('coalesce(%s, q.mean_vector%s::knn._vector)', raw, span)
                        ELSE col || '::knn._vector' END;
            asked := format('q.components%s::knn._vector', span);
            point := format(CASE WHEN mixed THEN 'knn._unit(%s::real[])' ELSE '%s::real[]::float8[]' END, own);
            IF rough AND p IN (1, 2) THEN
                IF metric.cosine THEN
                    lookup := format(E',\nLATERAL (SELECT knn._fetched(%s) OFFSET 0) %s (x)', own, alias);
                    own := alias || '.x';
                END IF;
                -- A subquery is evaluated once.
                asked := format(
                    CASE WHEN mixed OR metric.cosine THEN '(SELECT knn._direction(%s))' ELSE '(SELECT %s)' END, asked);
                gap := format('(%s * knn._l%s(%s, %s))', w, p,
                    CASE WHEN mixed THEN format('knn._direction(%s)', own) ELSE own END, asked);
                -- Bringing a vector to unit length takes long. That is left for those whose square float32 cannot hold.
                dot := format(E'(%s * CASE WHEN width_bucket(knn._dot(%s, %2$s), ''{1e-20, 1e20}''::float8[]) = 1\n'
                    || E'THEN knn._dot(%2$s, %3$s) / sqrt(knn._dot(%2$s, %2$s))\n'
                    || 'ELSE knn._dot(knn._direction(%2$s), %3$s) END)', w2, own, asked);
                square := format('%s * sign(knn._length(%s))', w2, own);
            ELSIF knn._is_lone(recipe) AND p = 2 AND f.dims > 32 THEN
                gap := format('knn._between(%s, (SELECT %s), %s)', own, asked, metric.cosine::text);
                dot := NULL;
            ELSE
                lookup := format(E',\nLATERAL (SELECT %s'
                    || E'\n    FROM (SELECT unnest(%s), unnest(q.components%s)) _p (x, y)) %s',
                    CASE WHEN metric.cosine THEN 'sum(_p.x * _p.y) AS dot, sum(_p.x * _p.x) AS square'
                         WHEN p = 1 THEN 'sum(abs(_p.x - _p.y)) AS gap'
                         WHEN p = 2 THEN 'sqrt(sum((_p.x - _p.y) * (_p.x - _p.y))) AS gap'
                         WHEN p = 'Infinity' THEN 'max(abs(_p.x - _p.y)) AS gap'
                         ELSE format('knn._norm(array_agg(abs(_p.x - _p.y)), %s) AS gap', knn._sql_float(p)) END,
                    point, span, alias);
                gap := format('(%s * %s.gap)', w, alias);
                dot := format('%s * %s.dot', w2, alias);
                square := format('%s * %s.square', w2, alias);
            END IF;
        END CASE;
        IF f.coordinate = 1 THEN
            SELECT point, NULL INTO latitude, gap;
        ELSIF f.coordinate = 2 THEN
            gap := format(E'(knn._arc(%s,\n%s,\nq.numbers[%s], q.numbers[%s]) * q.factor[%4$s])',
                latitude, point, f.nth - 1, f.nth);
        ELSIF axis THEN
            IF (f.scaling).learned THEN
                point := knn._sql_shape(f.spec, f.nth, 'q', '0');
            END IF;
            gap := CASE WHEN steep THEN 'knn._clamped' ELSE '' END || format(scaled, point, 'q.numbers', f.ordinality);
            IF kind = 'category' THEN  -- Looking a label up takes long, and most neighbours have the query's.
                gap := format(E'CASE WHEN %s IS DISTINCT FROM q.labels[%s]\nTHEN %s ELSE 0 END', raw, f.nth, gap);
            END IF;
            own := format(scaled, point, 'q.centre', f.ordinality);
            asked := format(scaled, format('q.numbers[%s]', f.ordinality), 'q.centre', f.ordinality);
            IF steep AND metric.cosine THEN
                own_numbers := own_numbers || format('abs(%s)', own);
                asked_numbers := asked_numbers || format('abs(%s)', asked);
                own := format('knn._tamed(%s, _largest.own)', own);
                asked := format('knn._tamed(%s, _largest.asked)', asked);
                IF f.nth = (SELECT count(*) FROM knn._features(recipe) n WHERE n.kind = 'number') THEN
                    lookup := format(E',\nLATERAL (SELECT greatest(%s), greatest(%s) OFFSET 0) _largest (own, asked)',
                        array_to_string(own_numbers, E',\n'), array_to_string(asked_numbers, E',\n'));
                END IF;
            END IF;
            dot := own || ' * ' || asked;
            square := own || ' * ' || own;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- The distance between the row and the point, and what it needs in the FROM list after the table.
CREATE OR REPLACE FUNCTION knn._sql_distance(recipe jsonb, rough boolean, steep boolean, OUT value text,
    OUT lookups text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    metric record := knn._metric(recipe);
BEGIN
    SELECT CASE
        WHEN NOT metric.cosine OR count(dot) = 0 THEN knn._sql_norm(array_agg(gap), NULL, metric.power)
        WHEN rough AND min(kind) = 'vector' AND jsonb_array_length(recipe -> 'features') = 1
        THEN format('greatest(1 - %s / %s, 0)', min(dot), knn._sql_float(min(weight) ^ 2))
        ELSE format(E'knn._cosine(\n%s,\n%s,\nq.square)', string_agg(dot, E'\n+ '), string_agg(square, E'\n+ ')) END,
        (SELECT string_agg(f.lookup, '') FROM knn._sql_features(recipe, rough, steep) f
            WHERE f.weight > 0 OR f.kind = 'number')
    INTO value, lookups FROM knn._sql_features(recipe, rough, steep) WHERE weight > 0 AND gap IS NOT NULL;
END $$;

-- What a row holds, whatever the fit. Clients read tables by these too.
CREATE OR REPLACE FUNCTION knn._sql_row(recipe jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key jsonb := knn._sql_key(recipe -> 'key');
    member text := knn._sql_where_or(recipe, format('knn._sql_where(%L) IS NULL', recipe));  -- It raises when run.
    root text := 'knn._root(' || knn._sql_labels(recipe) || ')';
    indexed text := CASE WHEN NOT knn._looks_outside(recipe) THEN nullif(member, 'true') END;
    before jsonb := recipe -> 'before' -> 0;
    moment text := CASE WHEN before IS NOT NULL
        THEN knn._sql_amount_if(before, knn._sql_present(before)) END;
    features record;
    targets record;
    hash text;
    usable text;
BEGIN
    PERFORM knn._fail('22023', format('The recipe of model "%s" is unsound', recipe ->> 'name'), 'Create it again.')
    WHERE (recipe ->> 'table' ~ '^"([^"]|"")+"[.]"([^"]|"")+"$') IS NOT TRUE;  -- It goes into SQL as it is.
    SELECT jsonb_agg(raw) AS raw, string_agg(needed, E'\nAND ') AS complete,
           string_agg(given, E'\nOR ') AS given
    INTO features FROM knn._sql_features(recipe, false, false);
    SELECT string_agg(knn._sql_present(spec), ' AND ') AS present, jsonb_agg(CASE recipe ->> 'task'
               WHEN 'classification' THEN knn._sql_class(spec, knn._sql_column(spec))
               ELSE format('CASE WHEN %s THEN %s::text END', knn._sql_present(spec), knn._sql_column(spec)) END)
                   AS texts,
           jsonb_agg(knn._sql_present(spec)) AS each_present
    INTO targets FROM jsonb_array_elements(recipe -> 'targets') spec;
    SELECT string_agg(format('hash_array_extended(ARRAY[%s], %s)', part, position), E'\n# ' ORDER BY position) INTO hash
    FROM (SELECT kind, string_agg(hashed, E',\n' ORDER BY ordinality) AS part
          FROM knn._sql_features(recipe, false, false) WITH ORDINALITY GROUP BY kind) parts
          JOIN knn._kinds ON name = kind;
    usable := concat_ws(E'\nAND ', key ->> 'keyed', CASE
        WHEN knn._imputes(recipe) AND features.complete IS NOT NULL THEN '(' || features.given || ')'
        ELSE features.complete END, CASE WHEN before IS NOT NULL THEN knn._sql_present(before) END);
    RETURN key || jsonb_build_object(
        'features', features.raw,
        'hash', concat_ws(E'\n# ', hash, root, 'hashfloat8extended(' || moment || ', 0)',
            '(' || indexed || ' IS TRUE)::integer'),
        'member', member,
        'indexed', concat_ws(E'\nAND ', usable, indexed),
        'usable', concat_ws(E'\nAND ', usable, nullif(member, 'true')),
        'votes', coalesce(targets.present, 'true'),
        'targets', coalesce(targets.texts, '[]'),
        'targets_present', coalesce(targets.each_present, '[]'),
        'group', root,
        'moment', moment,
        -- The table, with as much of a point as these expressions use.
        'rows', format('(SELECT %s) q (sized), %s _s', knn._is_sized(recipe)::text, recipe ->> 'table'));
END $$;

CREATE OR REPLACE FUNCTION knn._is_sized(recipe jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT recipe @> '{"features": [{"kind": "vector"}]}' OR NOT EXISTS (
        SELECT FROM knn._features(recipe) f JOIN knn._columns(knn._source(recipe)) c USING (name)
        WHERE f.kind = 'vector' AND c.modifier <> f.dims);
END $$;

-- A query for each target's class weights under class_weight='balanced', over the rows that its caller sees.
CREATE OR REPLACE FUNCTION knn._sql_balanced(recipe jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts jsonb := knn._sql_row(recipe);
BEGIN
    RETURN (
        SELECT 'SELECT jsonb_build_array(' || string_agg(format(
            '(SELECT jsonb_object_agg(label, weight) FROM (
                SELECT %s, sum(count(*)) OVER ()::float8 / (count(*) OVER () * count(*))
                FROM %s WHERE %s AND %s GROUP BY 1) classes (label, weight))',
            label, parts ->> 'rows', parts ->> 'usable', parts ->> 'votes'), ', ') || ')'
        FROM jsonb_array_elements_text(parts -> 'targets') label);
END $$;

CREATE OR REPLACE FUNCTION knn._balanced(recipe jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET enable_seqscan = on SET enable_bitmapscan = on SET extra_float_digits = 1 AS $$
DECLARE
    weights jsonb;
BEGIN
    EXECUTE knn._sql_balanced(knn._retyped(recipe)) INTO weights;
    RETURN weights;
END $$;
