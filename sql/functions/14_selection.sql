-- Searches that are made of several plain ones.

-- The other rows, by their distance to the nearest of several. Each search need reach only as far as the k-th so far.
CREATE OR REPLACE FUNCTION knn._similar_to_many(id text, request knn._request) RETURNS SETOF knn._neighbor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    recipe jsonb := (SELECT r.recipe FROM knn._recipes r WHERE r.id = _similar_to_many.id);
    key jsonb := knn._sql_key(recipe -> 'key') || jsonb_build_object('source', recipe ->> 'table', 'verbatim', true);
    skip integer := coalesce(request.skip, 0);
    most integer := request.k + skip;
    liked jsonb;
    best knn._neighbor[];
    found knn._neighbor[];
    fresh knn._neighbor[];
    one knn._request := request;
    like_key text;
BEGIN
    EXECUTE format('SELECT jsonb_object_agg(key, true) FROM unnest(knn_store.%s_spelled($1)) key', id) INTO liked
        USING request.keys;
    one.skip := 0;
    one.inner_search := true;
    FOREACH like_key IN ARRAY request.keys LOOP
        one.keys := ARRAY[like_key];
        one.k := most + least(cardinality(request.keys), most);
        LOOP
            EXECUTE format('SELECT array_agg(n) FROM knn_store.%s_search($1) n', id) INTO found USING one;
            fresh := ARRAY(SELECT n FROM unnest(found) n WHERE NOT liked ? n.key);
            EXIT WHEN (cardinality(found) = one.k AND cardinality(fresh) < most) IS NOT TRUE;
            one.k := 4 * one.k;  -- The liked rows crowd the others out.
        END LOOP;
        CONTINUE WHEN fresh = '{}';
        EXECUTE knn._fill('
            SELECT ARRAY(
                SELECT (row_number() OVER (ORDER BY _n.distance, {key_order}), _n.key, _n.distance, _n.target, NULL,
                    NULL, NULL)::knn._neighbor
                FROM (SELECT key, min(distance), min(target) FROM unnest($1) GROUP BY key) _n (key, distance, target),
                     LATERAL (SELECT {key_columns} FROM {source} _s WHERE {is:_n.key} LIMIT 1) _s
                ORDER BY 1 LIMIT $2)', key) INTO best USING best || fresh, most;
        one.radius := coalesce((best[most]).distance, request.radius);
    END LOOP;
    RETURN QUERY SELECT * FROM unnest(best[skip + 1:]);
END $$;

CREATE OR REPLACE FUNCTION knn._tally_name(nth integer, value jsonb) RETURNS text IMMUTABLE
RETURN nth::text || ' ' || CASE jsonb_typeof(value) WHEN 'number' THEN trim_scale(value::numeric)::text
    ELSE value::text END;

-- Of the nearest rows in turn, those that `unlike` and `at_most` let pass.
CREATE OR REPLACE FUNCTION knn._select(id text, request knn._request) RETURNS SETOF knn._neighbor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    recipe jsonb := (SELECT r.recipe FROM knn._recipes r WHERE r.id = _select.id);
    search text := format('SELECT array_agg(n) FROM knn_store.%s_search($1) n', id);
    skip integer := coalesce(request.skip, 0);
    most integer := request.k + skip;
    plain knn._request := request;
    against knn._request;
    names text[];
    caps numeric[];
    values_of text;
    found knn._neighbor[];
    nearer knn._neighbor[];
    rejected text[];
    unliked text;
    candidate record;
    tally text;
    counts jsonb := '{}';
    full_values jsonb[];
    chosen knn._neighbor[] := '{}';
    seen text[] := '{}';
BEGIN
    IF jsonb_typeof(request.at_most) <> 'object'
       OR request.at_most @? 'strict $.* ? (@.type() != "number" || @ < 1 || @.floor() != @)' THEN
        PERFORM knn._fail('22023', format('at_most cannot be %s', left(request.at_most::text, 60)),
            'Give columns with whole numbers from 1, such as {"brand": 2}.');
    END IF;
    SELECT array_agg(cap.key), array_agg(cap.value::numeric), knn._fill(
        'SELECT ARRAY[{values}]::jsonb[] FROM {source} _s WHERE {is:_n.key} AND {member} LIMIT 1',
        knn._sql_key(recipe -> 'key')
            || jsonb_build_object('member', knn._sql_where(recipe), 'source', recipe ->> 'table', 'verbatim', true,
            'values', string_agg(format('coalesce(%s #> %L, ''null'')',
                knn._sql_comparable(format('_s.%I', o.name), o.type, 'jsonb'), coalesce(o.path, '{}')), ', ')))
    INTO names, caps, values_of
    FROM jsonb_each(request.at_most) cap, knn._operand((recipe ->> 'table')::regclass, cap.key, NULL) o;
    full_values := array_fill('[]'::jsonb, ARRAY[coalesce(cardinality(names), 0)]);
    SELECT 0, 2 * most + 8, true, NULL, NULL, request.exclude || request.unlike
    INTO plain.skip, plain.k, plain.inner_search, plain.at_most, plain.unlike, plain.exclude;
    SELECT true, true INTO against.inner_search, against.any_group;

    LOOP
        EXECUTE search INTO found USING plain;
        against.among := ARRAY(SELECT key FROM unnest(found) EXCEPT SELECT unnest(seen));
        against.k := cardinality(against.among) + 1;
        rejected := seen;
        seen := seen || against.among;
        FOREACH unliked IN ARRAY coalesce(array_remove(request.unlike, NULL), '{}') LOOP
            against.keys := ARRAY[unliked];
            EXECUTE search INTO nearer USING against;
            rejected := rejected || ARRAY(
                SELECT key FROM (SELECT key, distance AS far, NULL::float8 AS near FROM unnest(found)
                                 UNION ALL SELECT key, NULL, distance FROM unnest(nearer)) pairs
                GROUP BY key HAVING min(near) < min(far));
        END LOOP;
        <<candidates>>
        FOR candidate IN EXECUTE format('
            SELECT (_n.*)::knn._neighbor AS neighbor, (%s) AS vals
            FROM unnest($1) _n WHERE _n.key <> ALL ($2) ORDER BY _n.rank', values_of) USING found, rejected
        LOOP
            FOR j IN 1 .. cardinality(full_values) LOOP
                CONTINUE candidates WHEN (counts -> knn._tally_name(j, candidate.vals[j]))::integer >= caps[j];
            END LOOP;
            chosen := chosen || candidate.neighbor;
            EXIT WHEN cardinality(chosen) = most;
            FOR j IN 1 .. cardinality(full_values) LOOP
                tally := knn._tally_name(j, candidate.vals[j]);
                counts := counts || jsonb_build_object(tally, coalesce((counts -> tally)::integer, 0) + 1);
                IF (counts -> tally)::integer >= caps[j] THEN
                    full_values[j] := full_values[j] || jsonb_build_array(candidate.vals[j]);
                END IF;
            END LOOP;
        END LOOP;
        EXIT WHEN cardinality(chosen) = most OR (cardinality(found) = plain.k) IS NOT TRUE;
        -- The next search need not look at values that are full.
        plain.filter := jsonb_build_object('$and',
            jsonb_build_array(coalesce(nullif(request.filter, 'null'), '{}'), coalesce((
            SELECT jsonb_object_agg(name, jsonb_build_object('not_in', vals))
            FROM unnest(names, full_values) f (name, vals)), '{}')));
        plain.k := least(2::bigint * plain.k, 1e9);
    END LOOP;
    RETURN QUERY SELECT place::integer, key, distance, target, vote, number, scores
    FROM unnest(chosen) WITH ORDINALITY n (rank, key, distance, target, vote, number, scores, place) OFFSET skip;
END $$;
