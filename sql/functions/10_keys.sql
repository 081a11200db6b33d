-- SQL for a table's key, in a row that goes by the alias _s. A composite key travels as the text of a JSON array.

CREATE OR REPLACE FUNCTION knn._key_parts(key jsonb) RETURNS SETOF jsonb
LANGUAGE sql IMMUTABLE ROWS 2 AS $$ SELECT jsonb_array_elements(coalesce(key -> 'parts', jsonb_build_array(key))) $$;

CREATE OR REPLACE FUNCTION knn._key_names(key jsonb) RETURNS text[] IMMUTABLE
RETURN ARRAY(SELECT part ->> 'name' FROM knn._key_parts(key) part);

-- Named so that no type on the search_path can take its place.
CREATE OR REPLACE FUNCTION knn._sql_key_type(spec jsonb) RETURNS text IMMUTABLE
RETURN regexp_replace(knn._key_type(spec), '^(text|uuid|date|bytea|name|inet|jsonb)$', 'pg_catalog.\1');

-- Off the search_path, citext's operators give way to those of text, which no index serves.
CREATE OR REPLACE FUNCTION knn._sql_operator(spec jsonb, symbol text) RETURNS text STABLE
RETURN format('OPERATOR(%s.%s)', coalesce((
    SELECT oprnamespace::regnamespace::text FROM pg_operator
    WHERE oprname = symbol::name AND oid >= 16384 AND oprleft = oprright AND format_type(oprleft, -1) = spec ->> 'type'
      AND oprnamespace = (SELECT typnamespace FROM pg_type WHERE oid = oprleft)), 'pg_catalog'), symbol);

-- Under a policy, Postgres looks a key up in an index only if its equality is marked so. That of numeric is not.
CREATE OR REPLACE FUNCTION knn._is_leakproof(key jsonb) RETURNS boolean STABLE
RETURN (SELECT bool_and(knn._key_type(part) IN (
            SELECT format_type(oprleft, -1) FROM pg_operator JOIN pg_proc p ON p.oid = oprcode
            WHERE oprname = '=' AND oprleft = oprright AND proleakproof))
        FROM knn._key_parts(key) part);

-- As it is stored: NULL unless all its parts are there.
CREATE OR REPLACE FUNCTION knn._sql_stored_key(key jsonb, alias text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN key ? 'parts' THEN (
            SELECT format('CASE WHEN %s THEN jsonb_build_array(%s)::pg_catalog.text END COLLATE "C"',
                string_agg(value || ' IS NOT NULL', ' AND '), string_agg(CASE
                    WHEN knn._key_type(part) IN ('bigint', 'numeric', 'boolean') THEN value
                    ELSE knn._sql_text(part, value) END, ', '))
            FROM knn._key_parts(key) part, knn._sql_column(part, alias) value)
        WHEN knn._stored_type(key) = 'bigint' THEN knn._sql_column(key, alias) || '::bigint'
        ELSE knn._sql_text(key, knn._sql_column(key, alias)) || ' COLLATE "C"' END;
END $$;

-- A list among these is cut where its argument goes: a key, or from `listed` on an array of them.
-- FROM {each_of} LATERAL (SELECT ... WHERE {picked} OFFSET 0) finds the listed rows by key, on any estimate.
CREATE OR REPLACE FUNCTION knn._sql_key(key jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stored text := knn._sql_stored_key(key, '_s');
    hole constant text := gen_random_uuid();
    parts record;
    tests text[];
BEGIN
    PERFORM knn._fail('22023', 'The key''s type is unsound', 'Create the model again.')
    FROM knn._key_parts(key) part WHERE (part ->> 'type' ~ '^([a-z0-9_ .]|"([^"]|"")+")+$') IS NOT TRUE;
    SELECT string_agg(value, ', ') AS columns, string_agg(value || ' IS NOT NULL', ' AND ') AS keyed,
           -- Numbers by size, and all else by code point.
           string_agg(CASE WHEN part ->> 'form' IN ('number', 'real', 'uuid', 'date', 'timestamp') THEN value
                           ELSE knn._sql_text(part, value) || ' COLLATE "C"' END, ', ') AS ordered,
           -- Rows are compared by one operator, which must suit every part.
           string_agg(value || CASE WHEN part ->> 'form' = 'caseless' AND key ? 'parts' THEN '::text' ELSE '' END, ', ')
               AS walked,
           string_agg(format('(%s::pg_catalog.jsonb OPERATOR(pg_catalog.->>) %s)::%s', hole, nth - 1,
               CASE part ->> 'form' WHEN 'caseless' THEN 'pg_catalog.text' ELSE knn._sql_key_type(part) END), ', ')
                   AS parsed
    INTO parts FROM knn._key_parts(key) WITH ORDINALITY p (part, nth), knn._sql_column(part) value;
    IF key ? 'parts' THEN
        tests := ARRAY(SELECT format('(%s) %s (%s)', parts.walked, symbol, parts.parsed)
            FROM unnest('{=, >, <=}'::text[]) symbol)
            || format('(%s) OPERATOR(pg_catalog.=) ANY (SELECT %s FROM pg_catalog.unnest(%s) _k (key))',
                parts.walked, replace(parts.parsed, hole, '_k.key'), hole)
            -- Left to join them itself, the planner may read a whole tenant for each key.
            || format('(SELECT DISTINCT %s FROM pg_catalog.unnest(%s) _k (key)) _k,',
                replace(parts.parsed, hole, '_k.key'), hole)
            || format('(%s) OPERATOR(pg_catalog.=) ROW(_k.*)', parts.walked);
    ELSE
        tests := ARRAY(SELECT format('%s %s %s::%s', parts.columns, knn._sql_operator(key, symbol), hole,
                                     knn._sql_key_type(key))
                       FROM unnest('{=, >, <=}'::text[]) symbol)
            || format('%s %s ANY (%s::%s[])', parts.columns, knn._sql_operator(key, '='), hole, knn._sql_key_type(key));
    END IF;
    RETURN jsonb_build_object(
        'key', CASE WHEN key ? 'parts' THEN stored ELSE parts.columns END,
        'key_text', CASE WHEN key ? 'parts' THEN stored ELSE knn._sql_text(key, parts.columns) END,
        'stored_key', stored,
        'keyed', parts.keyed,
        'key_columns', parts.walked,
        'key_order', CASE WHEN key ? 'parts' THEN format('ROW(%s)', parts.ordered) ELSE parts.ordered END,
        'is', string_to_array(tests[1], hole),
        'after', string_to_array(tests[2], hole),
        'up_to', string_to_array(tests[3], hole),
        'listed', string_to_array(tests[4], hole),
        'each_of', string_to_array(coalesce(tests[5], ' '), hole),
        'picked', string_to_array(coalesce(tests[6], tests[4]), hole));
END $$;

-- Keys that a user gave, once each is known to be a JSON array with a value for each of these columns.
-- A part with an entry in `types` is canonicalized.
CREATE OR REPLACE FUNCTION knn._composite(keys text[], names text[], types regtype[]) RETURNS text[]
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    key text;
    parts jsonb;
    canonical text[] := '{}';
BEGIN
    FOREACH key IN ARRAY keys LOOP
        parts := key;
        IF jsonb_array_length(parts) <> cardinality(names) THEN
            RAISE data_exception;
        END IF;
        FOR i IN 1 .. cardinality(types) LOOP
            CONTINUE WHEN types[i] IS NULL OR parts ->> i - 1 IS NULL;
            parts := jsonb_set(parts, ARRAY[(i - 1)::text], to_jsonb(knn._canonicalize(parts ->> i - 1, types[i])));
        END LOOP;
        canonical := array_append(canonical, parts::text);
    END LOOP;
    RETURN canonical;
EXCEPTION WHEN data_exception THEN
    RETURN ARRAY[knn._fail('22023', format('A key cannot be %s', left(key, 60)), format(
        'Give %s together: a tuple in Python, or a JSON array such as ''[3, 42]''. '
        || 'Options such as exclude take a list of those.', array_to_string(names, ', ')))];
END $$;
