-- From a filter to a condition on the table, which goes by the alias _s. Every value becomes a quoted literal.

-- `known` are the columns of a model's own filter, by the names that it gives them. Otherwise they are looked up,
-- and the caller must be allowed to read them.
CREATE OR REPLACE FUNCTION knn._predicate(source regclass, filter jsonb, known jsonb DEFAULT NULL) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF pg_column_size(filter) > 300 THEN
        PERFORM knn._fail('22023', problem,
            'Make it smaller, or put the values in a table and use {"in": {"table": ...}}.')
        FROM (SELECT CASE
            WHEN octet_length(filter::text) > 16e6 THEN 'The filter is larger than 16 MB'
            WHEN filter @? 'strict $.**{41}' THEN 'The filter is nested more than 40 levels deep'
            WHEN jsonb_array_length(jsonb_path_query_array(filter,
                'strict $.** ? (@.type() == "object").*.type()')) > 5000
            THEN 'The filter has more than 5,000 names and operators' END) limits (problem)
        WHERE problem IS NOT NULL;
    END IF;
    RETURN knn._conjunction(source, nullif(filter, 'null'), '_s', known);
END $$;

-- NULL if there is no condition.
CREATE OR REPLACE FUNCTION knn._conjunction(source regclass, filter jsonb, alias text, known jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text;
    tests jsonb;
    test record;
    operand record;
    conditions text[];
BEGIN
    IF jsonb_typeof(filter) <> 'object' THEN
        PERFORM knn._fail('22023', format('A filter cannot be %s', left(filter::text, 60)),
            'Give an object, such as {"sold": false, "price": {"lt": 500000}}.');
    END IF;
    FOR name, tests IN SELECT * FROM jsonb_each(filter) LOOP
        IF starts_with(name, '$') THEN
            IF NOT EXISTS (SELECT FROM pg_catalog.pg_attribute WHERE attrelid = source AND attname = name) THEN
                conditions := conditions || knn._combination(source, name, tests, alias, known);
                CONTINUE;
            END IF;
        END IF;
        operand := knn._operand(source, name, known);
        IF tests = '{}' THEN
            PERFORM knn._fail('22023', format('The filter on "%s" is empty', name), 'Give a value or an operator.');
        END IF;
        FOR test IN SELECT * FROM jsonb_each(
            CASE jsonb_typeof(tests) WHEN 'object' THEN tests ELSE jsonb_build_object('eq', tests) END)
        LOOP
            conditions := conditions || knn._condition(
                name, alias, format('%s.%I', alias, operand.name), operand.type, operand.path, test.key, test.value);
        END LOOP;
    END LOOP;
    RETURN array_to_string(conditions, ' AND ');
END $$;

CREATE OR REPLACE FUNCTION knn._combination(source regclass, operator text, filters jsonb, alias text, known jsonb)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    condition text;
    compared text;
BEGIN
    IF operator = '$not' AND jsonb_typeof(filters) = 'object' THEN
        condition := coalesce(knn._conjunction(source, filters, alias, known), 'true');
        -- The opposite of a column against a constant can be said so that an index serves it.
        compared := substring(condition FROM '^(\w+\.(?:\w+|"[^"]+")) (?:<|<=|>|>=|<>) (?:[-0-9.]+|''[^'']*'')$');
        RETURN CASE WHEN compared IS NULL THEN format('(%s) IS NOT TRUE', condition)
                    ELSE format('(NOT %s OR %s IS NULL)', condition, compared) END;
    ELSIF operator IN ('$or', '$and') AND jsonb_typeof(filters) = 'array' THEN
        RETURN (
            SELECT format('(%s)', coalesce(
                string_agg(coalesce(knn._conjunction(source, each, alias, known), 'true'),
                    format(' %s ', upper(substr(operator, 2)))),
                (operator = '$and')::text))
            FROM jsonb_array_elements(filters) each);
    END IF;
    RETURN knn._fail('22023', format('A filter cannot have "%s": %s', operator, left(filters::text, 60)),
        'Use $or or $and with a list of filters, or $not with one filter.');
END $$;

-- The column that a name means, whatever its case. A dotted name is a path into a JSON column, unless a column has it.
CREATE OR REPLACE FUNCTION knn._operand(
    source regclass, given text, known jsonb, OUT name text, OUT type regtype, OUT path text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts text[] := string_to_array(given, '.');
    head text;
    names text[];
BEGIN
    FOR depth IN REVERSE cardinality(parts) .. 1 LOOP
        head := array_to_string(parts[:depth], '.');
        IF known IS NULL THEN
            SELECT array_agg(attname ORDER BY attname <> head), (array_agg(atttypid ORDER BY attname <> head))[1]
            INTO names, type FROM pg_catalog.pg_attribute
            WHERE attrelid = source AND attnum > 0 AND lower(attname) = lower(head);
            name := CASE WHEN names[1] = head OR cardinality(names) = 1 THEN names[1] END;
            IF type::oid >= 16384 THEN
                type := knn._get_base_type(type);
            END IF;
        ELSE
            -- Others' types read as text.
            SELECT spec ->> 'name', to_regtype(regexp_replace(spec ->> 'type', '^.*[.].*[^][]', 'text'))
            INTO name, type FROM jsonb_array_elements(known) spec WHERE spec ->> 'called' = head;
        END IF;
        path := nullif(parts[depth + 1:], '{}');
        EXIT WHEN name IS NOT NULL;
    END LOOP;
    IF name IS NULL OR path IS NOT NULL AND type NOT IN ('jsonb'::regtype, 'json'::regtype) THEN
        PERFORM knn._fail('42703', format('The filter names "%s", but %s has no such column', given, source),
            CASE WHEN name IS NULL THEN 'Check its spelling.'
                ELSE format('"%s" is no JSONB column to look into.', name) END);
    ELSIF known IS NULL AND NOT has_column_privilege(source, name, 'SELECT') THEN
        PERFORM knn._fail('42501', format('Role %I may not read column "%s" of %s', current_user, name, source),
            'Leave it out of the filter, or have SELECT on it granted.');
    END IF;
END $$;

-- One operator on one column, or on the value at a `path` in it. `name` is for messages.
CREATE OR REPLACE FUNCTION knn._condition(
    name text, alias text, operand text, type regtype, path text[], operator text, value jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    sign text := '{"eq": "=", "lt": "<", "lte": "<=", "gt": ">", "gte": ">="}'::jsonb ->> operator;
    shape text := jsonb_typeof(value);
    is_json boolean := type IN ('jsonb'::regtype, 'json'::regtype);
BEGIN
    IF operator IN ('ne', 'not_in') THEN
        RETURN format('(%s) IS NOT TRUE',
            knn._condition(name, alias, operand, type, path, CASE operator WHEN 'ne' THEN 'eq' ELSE 'in' END, value));
    ELSIF is_json AND (path IS NOT NULL OR sign IS NULL AND operator <> 'in' OR type = 'json'::regtype) THEN
        RETURN knn._json_condition(name, alias, operand || '::jsonb', path, operator, sign, value);
    ELSIF sign IS NOT NULL AND shape <> 'null' THEN
        RETURN format('%s %s %s%s', operand, sign, knn._literal(name, type, value),
            CASE WHEN type = 'date'::regtype AND sign <> '=' THEN '::timestamp' END);  -- Or a time of day is lost.
    ELSIF operator = 'eq' THEN
        RETURN operand || ' IS NULL';
    ELSIF operator = 'in' AND shape = 'array' THEN
        RETURN format('(%s IN (%s)%s)', operand,
            coalesce((SELECT string_agg(knn._literal(name, type, each), ', ')
                FROM jsonb_array_elements(value) each), 'NULL'),
            CASE WHEN value @> 'null' THEN format(' OR %s IS NULL', operand) END);
    ELSIF operator = 'in' AND shape = 'object' THEN
        RETURN knn._membership(name, alias, operand, type, value);
    ELSIF operator IN ('contains', 'overlaps') AND shape NOT IN ('object', 'null') AND type::text LIKE '%[]' THEN
        RETURN format('%s %s %s', operand, CASE operator WHEN 'contains' THEN '@>' ELSE '&&' END,
            knn._literal(name, type, CASE shape WHEN 'array' THEN value ELSE jsonb_build_array(value) END));
    ELSIF operator IN ('like', 'ilike') AND shape = 'string'
          AND (SELECT typcategory IN ('S', 'E') FROM pg_catalog.pg_type WHERE oid = type) THEN
        RETURN format('%s::text %s %L', operand, upper(operator), value #>> '{}');
    END IF;
    RETURN knn._refuse_operator(name, operator, value, CASE
        WHEN type::text LIKE '%[]' THEN 'For an array, use contains or overlaps with a list.'
        WHEN operator IN ('contains', 'overlaps')
        THEN 'That is for arrays and JSONB. Use like or ilike with a pattern such as "%oak%", or in with a list.'
        WHEN operator IN ('like', 'ilike') THEN 'That is for text, with a pattern such as "oak%".' END);
END $$;

CREATE OR REPLACE FUNCTION knn._refuse_operator(name text, operator text, value jsonb, hint text) RETURNS text STABLE
RETURN knn._fail('22023', format('The filter on "%s" cannot be "%s": %s', name, operator, left(value::text, 60)),
    coalesce(hint, 'Use a bare value; ne, lt, lte, gt or gte with a value; in or not_in with a list; '
        || 'like or ilike with a pattern; or contains or overlaps.'));

-- Values of another JSON type than the one given never match. A path that is not there counts as null.
CREATE OR REPLACE FUNCTION knn._json_condition(
    name text, alias text, operand text, path text[], operator text, sign text, value jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shape text := jsonb_typeof(value);
    there text := CASE WHEN path IS NULL THEN operand ELSE format('(%s #> %L)', operand, path) END;
    nested jsonb := value;
BEGIN
    IF operator = 'eq' AND shape = 'null' THEN
        RETURN format('coalesce(%s, ''null'') = ''null''', there);
    ELSIF operator = 'contains' OR operator = 'eq' AND shape NOT IN ('array', 'object') THEN
        -- As containment in the whole column, which a GIN index serves. That cannot say a place in an array.
        IF path IS NOT NULL AND (operator = 'eq' OR shape IN ('array', 'object'))
           AND NOT EXISTS (SELECT FROM unnest(path) step WHERE step ~ '^[-+ ]*[0-9]+$') THEN
            FOR i IN REVERSE cardinality(path) .. 1 LOOP
                nested := jsonb_build_object(path[i], nested);
            END LOOP;
            RETURN format('%s @> %L', operand, nested);
        END IF;
        RETURN format('%s %s %L', there, coalesce(sign, '@>'), value);
    ELSIF operator = 'eq' THEN
        RETURN format('%s = %L', there, value);
    ELSIF sign IS NOT NULL AND shape IN ('number', 'string') THEN
        RETURN format('%s %s %L AND jsonb_typeof(%1$s) = %4$L', there, sign, value, shape);
    ELSIF operator = 'in' AND shape = 'array' THEN
        RETURN format('coalesce(%s, ''null'') = ANY (%L::jsonb[])', there, ARRAY(SELECT jsonb_array_elements(value)));
    ELSIF operator = 'in' AND shape = 'object' THEN
        RETURN knn._membership(name, alias, there, 'jsonb', value);
    ELSIF operator = 'overlaps' AND shape NOT IN ('object', 'null') THEN
        RETURN format('%s @> ANY (%L::jsonb[])', there, ARRAY(
            SELECT jsonb_build_array(jsonb_path_query(value, 'lax $[*]'))));
    ELSIF operator IN ('like', 'ilike') AND shape = 'string' THEN
        RETURN format('%s #>> ''{}'' %s %L AND jsonb_typeof(%1$s) = ''string''', there, upper(operator),
            value #>> '{}');
    END IF;
    RETURN knn._refuse_operator(name, operator, value, format(
        'To look inside it, name a path, as in "%s.%s", or use contains with an object.', name, operator));
END $$;

-- SQL for a value of `type` that compares with one of `other_type` alike in every session.
CREATE OR REPLACE FUNCTION knn._sql_comparable(value text, type regtype, other_type regtype) RETURNS text STABLE
RETURN format(CASE
    WHEN other_type = 'timestamptz'::regtype AND type = ANY ('{date, timestamp}'::regtype[])
    THEN 'pg_catalog.timezone(''UTC'', %s::timestamp)'
    WHEN other_type = 'timetz'::regtype AND type = 'time'::regtype THEN '(%s::text || ''Z'')::timetz'
    WHEN other_type <> 'jsonb'::regtype OR type = other_type THEN '%s'
    WHEN knn._is_plain_type(type) AND type <> ALL ('{float4, float8}'::regtype[]) THEN 'to_jsonb(%s)'
    ELSE 'knn._to_jsonb(%s)' END, value);

-- Postgres probes the other table for each candidate, or joins the two where that is quicker.
CREATE OR REPLACE FUNCTION knn._membership(name text, alias text, operand text, type regtype, other jsonb)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    relation regclass;
    inner_alias text := alias || '_in';
    listed record;
    listed_value text;
BEGIN
    IF (jsonb_typeof(other -> 'table') = 'string' AND jsonb_typeof(other -> 'column') = 'string'
        AND other - '{table, column, filter}'::text[] = '{}') IS NOT TRUE THEN
        PERFORM knn._refuse_operator(name, 'in', other,
            'Give a list, or {"table": ..., "column": ..., "filter": ...}.');
    ELSIF length(inner_alias) > 30 THEN
        PERFORM knn._fail('22023', 'The filter looks into other tables more than 9 levels deep', 'Use a view.');
    END IF;
    relation := knn._table_named(other ->> 'table');
    listed := knn._operand(relation, other ->> 'column', NULL);
    listed_value := format('%s.%I', inner_alias, listed.name);
    IF listed.path IS NOT NULL THEN
        SELECT format('(%s::jsonb #> %L)', listed_value, listed.path), 'jsonb' INTO listed_value, listed.type;
    END IF;
    RETURN format('EXISTS (SELECT FROM %s %s WHERE %s = %s AND %s)', relation, inner_alias,
        knn._sql_comparable(listed_value, listed.type, type), knn._sql_comparable(operand, type, listed.type),
        coalesce(knn._conjunction(relation, nullif(other -> 'filter', 'null'), inner_alias, NULL), 'true'));
END $$;

-- Just so, or split at its first dot, or as SQL would read it.
CREATE OR REPLACE FUNCTION knn._table_named(name text) RETURNS regclass
LANGUAGE plpgsql STABLE AS $$
DECLARE
    relation regclass;
BEGIN
    BEGIN
        relation := CASE WHEN octet_length(name) <= 63 THEN to_regclass(quote_ident(name)) END;
        IF relation IS NULL AND strpos(name, '.') > 1 THEN
            relation := to_regclass(format('%I.%I', split_part(name, '.', 1), substr(name, strpos(name, '.') + 1)));
        END IF;
        relation := coalesce(relation, to_regclass(name));
    EXCEPTION WHEN invalid_name OR syntax_error OR feature_not_supported THEN
        NULL;
    END;
    PERFORM knn._fail('42P01', format('The filter names table "%s", which does not exist', left(name, 130)),
        'Check its name and schema.') WHERE relation IS NULL;
    RETURN relation;
END $$;

CREATE OR REPLACE FUNCTION knn._literal(name text, type regtype, value jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF type = 'jsonb'::regtype THEN
        RETURN quote_literal(value::text);
    ELSIF type = ANY ('{int2, int4, int8}'::regtype[])
          AND (jsonb_typeof(value) = 'number' OR value #>> '{}' ~ '^-?[0-9]+[.][0-9]+$') THEN
        RETURN trim_scale((value #>> '{}')::numeric);  -- Bare, so that an integer column can be compared with 2.5.
    ELSIF jsonb_typeof(value) IN ('string', 'boolean')
          AND type = ANY ('{int2, int4, int8, float4, float8, numeric}'::regtype[]) THEN
        IF value IN ('"Infinity"', '"-Infinity"') THEN
            RETURN quote_literal(value #>> '{}') || '::numeric';
        ELSIF value #>> '{}' !~* '^ *[-+]?([0-9.]|inf|nan)' THEN
            PERFORM knn._fail('22023', format('Column "%s" cannot be compared with %s', name, left(value::text, 60)),
                'Give a number.');
        END IF;
    ELSIF type::text LIKE '%[]' THEN
        IF jsonb_typeof(value) = 'array' THEN
            RETURN quote_literal(knn._readable(name, type, ARRAY(SELECT jsonb_array_elements_text(value))::text));
        ELSIF value #>> '{}' NOT LIKE '{%}' OR jsonb_typeof(value) = 'object' THEN
            PERFORM knn._fail('22023',
                format('Column "%s" holds arrays, and cannot equal %s', name, left(value::text, 60)),
                format('Use {"contains": [%s]}, or overlaps for any of several.', left(value::text, 60)));
        END IF;
    ELSIF jsonb_typeof(value) IN ('array', 'object') THEN
        PERFORM knn._fail('22023', format('Column "%s" cannot equal %s', name, left(value::text, 60)),
            'To allow any of several values, use {"in": [...]}.');
    END IF;
    IF NOT knn._is_plain_type(type) OR type = 'uuid'::regtype
       OR type = 'bool'::regtype AND jsonb_typeof(value) <> 'boolean' THEN
        RETURN quote_nullable(knn._readable(name, type, value #>> '{}'));
    END IF;
    RETURN quote_nullable(value #>> '{}');
END $$;

-- The text of a value for column `name`, checked and made independent of the session's settings.
CREATE OR REPLACE FUNCTION knn._readable(name text, type regtype, spelled text) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    IF type = 'bool'::regtype THEN
        RETURN spelled::boolean;
    ELSIF type = 'uuid'::regtype THEN
        RETURN spelled::uuid;
    END IF;
    RETURN knn._canonicalize(spelled, type);
EXCEPTION WHEN data_exception THEN
    RETURN knn._fail('22023', format('Column "%s" cannot be compared with "%s"', name, left(spelled, 60)),
        CASE WHEN type = 'bool'::regtype THEN 'Give true or false.' WHEN type = 'uuid'::regtype THEN 'Give a UUID.'
             WHEN type::text ~ '^"?(date|timestamp)\M' THEN 'Give a date such as "2024-01-31".'
             ELSE format('Give a value of type %s.', type) END);
END $$;

-- `query`, with the value of each column in `names` as text that every session parses alike.
CREATE OR REPLACE FUNCTION knn._canonicalize_query(query jsonb, names text[], types regtype[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    value jsonb;
BEGIN
    FOR i IN 1 .. cardinality(names) LOOP
        CONTINUE WHEN types[i] IS NULL;
        value := query -> names[i];
        query := query || jsonb_build_object(names[i], knn._readable(names[i], types[i], CASE jsonb_typeof(value)
            WHEN 'array' THEN ARRAY(SELECT jsonb_array_elements_text(value))::text ELSE value #>> '{}' END));
    END LOOP;
    RETURN (query);
END $$;

-- Under same=, the filter that a query's own values make.
CREATE OR REPLACE FUNCTION knn._same(names text[], query jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text;
    filter jsonb := '{}';
BEGIN
    FOREACH name IN ARRAY names LOOP
        IF query -> name IS NULL THEN
            PERFORM knn._fail('22023', format('The query lacks "%s", which neighbours must share', name),
                'Give the query by name, with that column in it.');
        END IF;
        filter := filter || jsonb_build_object(name, jsonb_build_object('eq', query -> name));
    END LOOP;
    RETURN filter;
END $$;

-- What the planner expects of a query, and whether it would read a whole table.
-- Volatile only because EXPLAIN demands it.
CREATE OR REPLACE FUNCTION knn._estimate(query text, OUT cost float8, OUT matches float8, OUT reads_all boolean)
LANGUAGE plpgsql VOLATILE
SET enable_seqscan = on SET enable_bitmapscan = on SET enable_hashjoin = on SET enable_mergejoin = on AS $$
DECLARE
    plan text;
BEGIN
    -- In JSON no name can pass for a field. Parsing it all would take longer than planning did.
    EXECUTE 'EXPLAIN (FORMAT JSON) ' || query INTO plan;
    cost := split_part(split_part(plan, '"Total Cost": ', 2), ',', 1);
    matches := split_part(split_part(plan, '"Plan Rows": ', 2), ',', 1);
    reads_all := strpos(plan, '"Node Type": "Seq Scan"') > 0;
END $$;

-- About how many rows meet a condition, from that `share` of a table's pages.
CREATE OR REPLACE FUNCTION knn._sampled(source text, condition text, share float8, OUT matches float8)
LANGUAGE plpgsql STABLE SET enable_seqscan = on SET enable_hashjoin = on SET enable_mergejoin = on AS $$
BEGIN
    EXECUTE format('SELECT count(*) / $1 FROM %s TABLESAMPLE SYSTEM (100 * $1) REPEATABLE (0) WHERE %s',
        source, condition) INTO matches USING share;
END $$;

-- About how many rows a table has, from what any role can see of it.
CREATE OR REPLACE FUNCTION knn._tuples(source oid) RETURNS float8
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT reltuples FROM pg_catalog.pg_class WHERE oid = source AND reltuples > 0), (
        SELECT sum(CASE WHEN reltuples > 0 THEN reltuples / greatest(relpages, 1) ELSE 60 END
                   * pg_relation_size(oid) / 8192)
        FROM knn._family(source) member JOIN pg_catalog.pg_class ON oid = member));
END $$;
