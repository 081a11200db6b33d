-- A model's own SQL: the templates of model/, filled in from its recipe.

-- In one pass, so that braces in a name stay as they are. A value's later lines are indented as far as its first.
-- In {name:argument}, the part is a list of pieces, and the argument goes between them.
CREATE OR REPLACE FUNCTION knn._fill(template text, parts jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    pieces text[] := string_to_array(template, '{');
    line text := split_part(pieces[1], E'\n', -1);
    inside text;
    name text;
    value text;
BEGIN
    FOR i IN 2 .. cardinality(pieces) LOOP
        inside := split_part(pieces[i], '}', 1);
        name := split_part(inside, ':', 1);
        IF parts ? name THEN
            value := coalesce(parts ->> name, '');
            IF inside <> name THEN
                value := array_to_string(ARRAY(SELECT jsonb_array_elements_text(parts -> name)),
                    substr(inside, length(name) + 2));
            END IF;
            IF strpos(value, E'\n') > 0 AND NOT parts @> '{"verbatim": true}' THEN
                value := replace(value, E'\n', E'\n' || repeat(' ', length(line) - length(ltrim(line)) + 4));
            END IF;
            pieces[i] := value || substr(pieces[i], length(inside) + 2);
        ELSE
            PERFORM knn._unknown('placeholder', name) WHERE name ~ '^[a-z_]+$';
            pieces[i] := '{' || pieces[i];
        END IF;
        line := CASE WHEN strpos(pieces[i], E'\n') > 0 THEN split_part(pieces[i], E'\n', -1) ELSE line END;
    END LOOP;
    RETURN array_to_string(pieces, '');
END $$;

CREATE OR REPLACE FUNCTION knn._recipe_id(recipe jsonb) RETURNS bigint IMMUTABLE
RETURN hashtextextended(recipe::text, 0);

-- For the tables, the triggers and the upkeep.
CREATE OR REPLACE FUNCTION knn._parts_of_store(id text, recipe jsonb, layout jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    key jsonb := recipe -> 'key';
    names text[] := knn._names(recipe);
    source oid := knn._source(recipe);
    row_sql jsonb := knn._sql_row(recipe);
    watched text[];
    prefix text := 'knn_store.' || id;
BEGIN
    -- A trigger cannot see a generated value in time, so it watches what that is made from.
    watched := ARRAY(
        SELECT DISTINCT quote_ident(coalesce(base.attname, name)) FROM unnest(names) name
        LEFT JOIN pg_attribute a ON a.attrelid IN (SELECT knn._family(source)) AND a.attname = name
            AND a.attgenerated <> ''
        LEFT JOIN pg_attrdef d ON adrelid = a.attrelid AND adnum = a.attnum
        LEFT JOIN pg_depend ON refobjid = a.attrelid AND refobjsubid NOT IN (0, a.attnum) AND (classid, objid, objsubid)
            IN (('pg_attrdef'::regclass, d.oid, 0), ('pg_class'::regclass, a.attrelid, a.attnum))
        LEFT JOIN pg_attribute base ON base.attrelid = a.attrelid AND base.attnum = refobjsubid ORDER BY 1);
    RETURN row_sql - '{features, targets, targets_present, rows, moment}'::text[] || jsonb_build_object(
        'm', prefix,
        'id', id,
        'side', layout ->> 'side',
        'sketch', layout ->> 'sketch',
        'fit_id', quote_nullable(layout ->> 'fit_id'),
        'table_owner', quote_literal(coalesce(layout ->> 'table_owner', '')),
        'source', recipe ->> 'table',
        'source_name', quote_literal(recipe ->> 'table'),
        'names', quote_literal(names) || '::text[]',
        'key_type', knn._key_type(key),
        'key_names', quote_literal(knn._key_names(key)) || '::text[]',
        'composite', key ? 'parts',
        'leakproof_key', knn._is_leakproof(key),
        'grouped', recipe -> 'same' <> '[]',
        'group', coalesce('knn._root(' || knn._sql_labels(recipe) || ')', '0::bigint'),
        'labels', coalesce(knn._sql_labels(recipe), 'NULL::text[]'),
        'followed', NOT knn._looks_outside(recipe),
        'has_index', knn._has_index(recipe),
        'has_class_map', knn._has_class_map(recipe),
        'class_labels', format('ARRAY[%s]::text[]', array_to_string(
            ARRAY(SELECT '(' || jsonb_array_elements_text(row_sql -> 'targets') || ') COLLATE "C"'), E',\n')),
        'stored_type', knn._stored_type(key),
        'by_bytes', CASE knn._stored_type(key) WHEN 'text' THEN 'COLLATE "C"' END,
        -- Equal keys may be spelled in several ways, of which the log has one.
        'key_spelled_so', CASE WHEN knn._key_type(key) IN ('bigint', 'text', 'uuid') AND NOT key ? 'parts' THEN 'true'
                               ELSE knn._sql_stored_key(key, '_s') || ' = ANY (keys)' END,
        'numbered', knn._stored_type(key) = 'bigint',
        'indexed_key', CASE knn._stored_type(key) WHEN 'bigint' THEN knn._sql_column(key)
            ELSE knn._sql_stored_key(key, '_s') END,
        'old_key', knn._sql_stored_key(key, 'OLD'),
        'old_key_is_builtin', (SELECT string_agg(format('pg_typeof(OLD.%I)::oid < 16384', name), ' AND ')
                               FROM unnest(knn._key_names(key)) name),
        -- Whether the store's owner may read every row of the table that is given as the argument, and write the log.
        'may_log', string_to_array(format($sql$(has_table_privilege(@, 'SELECT') AND NOT row_security_active(@)
AND has_table_privilege('%s_log'::regclass, 'INSERT')
AND has_sequence_privilege('%1$s_logged'::regclass, 'USAGE')
AND has_schema_privilege('knn_store', 'USAGE'))$sql$, prefix), '@'),
        'new_key', knn._sql_stored_key(key, 'NEW'),
        'old_values', (SELECT string_agg('OLD.' || name, E',\n') FROM unnest(watched) name),
        'new_values', (SELECT string_agg('NEW.' || name, E',\n') FROM unnest(watched) name),
        'generated_key', EXISTS (
            SELECT FROM pg_attribute
            WHERE attrelid = source AND attname = ANY (knn._key_names(key)) AND attgenerated <> ''),
        'generated_from', quote_literal(knn._generated_from(source, names)),
        -- The log, without wading through the deleted entries that wait for a vacuum.
        'pending', format(E'(\nSELECT log.ctid, log.* FROM %s_log log WHERE log.xid = ANY (state.open)\nUNION ALL\n'
            || E'SELECT log.ctid, log.* FROM %1$s_log log\n'
            || E'WHERE (log.xid, log.id) > (state.last_xid, state.last_id)\n)', prefix),
        'distance', CASE (knn._metric(recipe)).power WHEN 1 THEN 'knn._l1' ELSE 'knn._l2' END,
        -- Plain numbers are written out, since a call for each row would take a sixth of a merge's time.
        'row_sketch', (
            SELECT CASE WHEN bool_and(axis) AND (layout -> 'faithful')::boolean
                AND NOT (knn._metric(recipe)).cosine AND NOT knn._is_on_globe(recipe)
            THEN 'ARRAY[' || string_agg(
                format('knn._encoded(%s, centre[%s], factor[%2$s], 1, origin[%2$s])', point, ordinality), E',\n') || ']'
            ELSE format(E'knn._sketch(q.sketcher, basis,\nARRAY[%s]::float8[],\nARRAY[%s]::text[],\n%s,\n%s)',
                string_agg(point, E',\n') FILTER (WHERE axis),
                string_agg(point, E',\n') FILTER (WHERE kind = 'category' AND NOT axis),
                coalesce('to_jsonb(ARRAY[' || string_agg(point, E',\n') FILTER (WHERE kind = 'tags')
                    || '])', 'NULL::jsonb'),
                coalesce(string_agg(point, E'\n|| ') FILTER (WHERE kind = 'vector'), 'NULL::float8[]')) END
            FROM knn._sql_features(recipe, false, false) WITH ORDINALITY),
        -- A plan cached while a table was tiny must still be right once it is large.
        'by_index', 'SET plan_cache_mode = force_generic_plan SET jit = off' || CASE WHEN knn._has_index(recipe)
            THEN E'\nSET enable_seqscan = off SET enable_bitmapscan = off\n'
                || 'SET enable_hashjoin = off SET enable_mergejoin = off' ELSE '' END,
        -- A newline in a name must not be indented.
        'verbatim', recipe::text LIKE '%\\n%' OR array_to_string(watched, '') LIKE E'%\n%');
END $$;

-- Changes when a generated column among these comes to be made from other columns.
CREATE OR REPLACE FUNCTION knn._generated_from(source oid, names text[]) RETURNS text STABLE
RETURN (
    SELECT coalesce(hashtextextended(string_agg(DISTINCT attname || ' ' || pg_get_expr(adbin, adrelid), ', '), 0), 0)
    FROM pg_attribute JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
    WHERE attrelid IN (SELECT knn._family(source)) AND attname = ANY (names) AND attgenerated <> '');

-- For the walk and the search.
CREATE OR REPLACE FUNCTION knn._parts_of_search(recipe jsonb, layout jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    key jsonb := recipe -> 'key';
    metric record := knn._metric(recipe);
    exact record := knn._sql_distance(recipe, false, (layout -> 'steep')::boolean);
    rough record := knn._sql_distance(recipe, true, (layout -> 'steep')::boolean);
    targets text[] := ARRAY(SELECT jsonb_array_elements_text(knn._sql_row(recipe) -> 'targets'));
    weighting knn._weightings := (SELECT w FROM knn._weightings w WHERE name = recipe ->> 'weights');
    vectors record;
    sifts boolean;
BEGIN
    SELECT coalesce(sum(dims), 0) AS dims, coalesce(sum(weight), 0) AS weights,
           coalesce(sum(weight * sqrt(dims)), 0) AS units, least(min(nullif(weight, 0)), 1) AS lightest
    INTO vectors FROM knn._features(recipe) WHERE kind = 'vector';
    sifts := vectors.dims > 0 AND metric.power IN (1, 2);
    RETURN jsonb_build_object(
        'name', quote_literal(recipe ->> 'name'),
        'recipe_id', knn._recipe_id(recipe),
        'k', (recipe -> 'k')::integer,
        'p', knn._sql_float(metric.power),
        'cosine', metric.cosine,
        'diameter', knn._sql_float(
            2 * knn._earth() * (recipe #> '{features, 0, weight}')::float8 * knn._is_on_globe(recipe)::integer),
        'dims', (layout -> 'dims')::integer,
        'graph_type', (SELECT format('%s.%I(%s)', extnamespace::regnamespace, layout ->> 'sketch',
            (layout -> 'dims')::integer)
                       FROM pg_extension WHERE extname = 'vector'),
        'faithful', (layout -> 'faithful')::boolean AND metric.power IN (1, 2),
        'exact', exact.value,
        'exact_lookups', exact.lookups,
        'rough', rough.value,
        'rough_lookups', rough.lookups,
        -- How far a rough distance can be off: by a share of itself, and by so much more.
        'rough_share', knn._sql_float(2::float8 ^ -23 * (vectors.dims + 8)),
        'rough_error', knn._sql_float(CASE
            WHEN metric.cosine AND vectors.dims > 0 THEN 2::float8 ^ -23 * (vectors.dims + 8)
            WHEN metric.cosine THEN 2::float8 ^ -47
            ELSE 2::float8 ^ -21 * vectors.units * (jsonb_array_length(recipe -> 'features') > 1)::integer
                 + 1e-18 * (1 + vectors.weights) END),
        -- It overflows in float32 before it is weighted, and may then stand for any that is this large.
        'rough_overflow', knn._sql_float(1e19 * vectors.lightest),
        'sifted_dims', CASE WHEN sifts THEN vectors.dims ELSE 0 END,
        -- Among embeddings any walk reads many sketches.
        'dear_walks', sifts AND vectors.dims > 32,
        -- Postgres stores those apart from their rows.
        'long_vectors', sifts AND vectors.dims > 500,
        'scanned', CASE WHEN sifts THEN rough.value ELSE exact.value END,
        'scanned_lookups', CASE WHEN sifts THEN rough.lookups ELSE exact.lookups END,
        -- A second test on a sketch, for the metrics that the Euclidean distance bounds only loosely. Only from
        -- inside a box do the Manhattan distances to two opposite corners add up to no more than its edges.
        'screen', CASE WHEN metric.power > 2 THEN 'knn._l1(r.vector, low) + knn._l1(r.vector, high) <= edge'
                       WHEN metric.power NOT IN (1, 2) THEN 'knn._l1(r.vector, probe) <= edge' ELSE 'true' END,
        -- What measuring a row costs, where looking one up costs 1.
        'scan_cost', CASE WHEN vectors.dims > 0 OR recipe @> '{"features": [{"kind": "tags"}]}' THEN 1
                          ELSE 0.03 + 0.006 * jsonb_array_length(recipe -> 'features') END,
        'key_name', quote_literal(array_to_string(knn._key_names(key), ', ')),
        -- Out and in again to shed our collation, under which the table's own index would be of no use.
        'is_found', array_to_string(ARRAY(SELECT jsonb_array_elements_text(knn._sql_key(key) -> 'is')),
            CASE knn._stored_type(key) WHEN 'bigint' THEN 'r.key' ELSE 'textin(textout(r.key))' END),
        'query_columns', (
            SELECT string_agg(DISTINCT CASE spec ->> 'form'
                WHEN 'interval' THEN format('knn._to_jsonb(%s) AS %I', knn._sql_column(spec), spec ->> 'name')
                ELSE knn._sql_column(spec) END, E',\n')
            FROM knn._uses(recipe) WHERE role IN ('features', 'same', 'before')),
        'same', quote_literal(ARRAY(SELECT jsonb_array_elements(recipe -> 'same') ->> 'name')) || '::text[]',
        -- Frames hold integers as floats where some are missing, and 1.0 is no integer to Postgres.
        'same_columns', (
            SELECT coalesce(string_agg(format('%I %s', spec ->> 'name', CASE
                WHEN spec ->> 'type' LIKE '%[]' OR spec ->> 'form' NOT IN ('number', 'text', 'caseless')
                THEN substring(spec ->> 'type' FROM '^(?:[a-z0-9_ .]|"(?:[^"]|"")+")+(?:\[\])?$')
                WHEN spec ->> 'form' = 'number' THEN 'numeric' ELSE 'text' END), ', '), 'none text')
            FROM jsonb_array_elements(recipe -> 'same') spec),
        'same_is_plain', NOT recipe @? '$.same[*].form ? (@ == "date" || @ == "timestamp" || @ == "interval")',
        'same_types', knn._sql_temporal_types(recipe -> 'same'),
        'key_types', knn._sql_temporal_types(coalesce(key -> 'parts', '[]')),
        'task', quote_nullable(recipe ->> 'task'),
        'target_names', quote_literal(ARRAY(SELECT jsonb_array_elements(recipe -> 'targets') ->> 'name')) || '::text[]',
        'target_text', CASE WHEN cardinality(targets) > 1
            THEN format('to_jsonb(ARRAY[%s])::text', array_to_string(targets, E',\n'))
                            ELSE coalesce(targets[1], 'NULL::text') END,
        'numeric_labels', quote_literal(ARRAY(
            SELECT jsonb_array_elements(recipe -> 'targets') ->> 'form' IN ('number', 'real'))) || '::boolean[]',
        'balanced', recipe @> '{"class_weight": "balanced"}',
        'vote', coalesce(weighting.vote, knn._unknown('weighting', recipe ->> 'weights')),
        'kth_vote', replace(weighting.vote, '[i]', '[k]'),
        'beyond', weighting.beyond,
        'learned', knn._is_learned(recipe),
        'effects', (SELECT string_agg(E'\n+ ' || knn._sql_shape(spec, nth, 'effects', '_o.shift'), '')
                    FROM knn._features(recipe) WHERE recipe @> '{"adjust": true}'),
        'timed', knn._sql_row(recipe) ->> 'moment' IS NOT NULL,
        'earlier', coalesce(
            'knn._precedes(' || knn._sql_column(recipe -> 'before' -> 0) || ', q.moment, q.exact_moment)', 'true'));
END $$;

CREATE OR REPLACE FUNCTION knn._render(template text, id text, recipe jsonb, layout jsonb) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts jsonb := knn._parts_of_store(id, recipe, layout) || knn._parts_of_search(recipe, layout);
    suffix text := '';
BEGIN
    PERFORM knn._fail('22023', format('The layout of model "%s" is unsound', recipe ->> 'name'), 'Create it again.')
    WHERE (id ~ '^m[0-9a-f]{12}$' AND layout ->> 'side' IN ('a', 'b') AND layout ->> 'sketch' IN ('vector', 'halfvec'))
        IS NOT TRUE;
    -- No name may close a quoted body.
    WHILE parts::text ~ format('\$(body|sql)%s\$', suffix) LOOP
        suffix := suffix || '_';
    END LOOP;
    RETURN knn._fill(
        replace(replace(template, '$body$', '$body' || suffix || '$'), '$sql$', '$sql' || suffix || '$'), parts);
END $$;

-- Every function of a model. None holds data or a lock, so they can be replaced at any moment.
CREATE OR REPLACE FUNCTION knn._code_of(id text, recipe jsonb, layout jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN knn._render(
        knn._template_triggers() || knn._template_scheduling() || knn._template_upkeep()
        || knn._template_reconcile() || knn._template_place()
        || knn._template_split() || knn._template_plant() || knn._template_walk() || knn._template_policies()
        || knn._template_arguments() || knn._template_votes() || knn._template_plan() || knn._template_search()
        || knn._template_changes() || knn._template_classes(),
        id, recipe, layout);
END $$;
