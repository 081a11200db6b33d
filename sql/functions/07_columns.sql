-- A table's columns, and whether a recipe still fits them.

-- A column's form says how its values, or an array's elements, are read. For a domain, `type` is the one beneath.
-- With nothing else on the path, types are spelled the same for everyone.
CREATE OR REPLACE FUNCTION knn._columns(source oid)
RETURNS TABLE (name text, place smallint, form text, type text, declared text, modifier integer)
LANGUAGE plpgsql STABLE ROWS 20 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE typed (name, place, declared, type, modifier) AS (
        SELECT attname, attnum, atttypid, atttypid, atttypmod FROM pg_attribute
        WHERE attrelid = source AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT c.name, c.place, c.declared, typbasetype, typtypmod
        FROM typed c JOIN pg_type ON oid = c.type WHERE typtype = 'd'
    )
    SELECT c.name::text COLLATE "default", c.place,
           CASE WHEN e.typname IN ('int2', 'int4', 'int8', 'float8', 'numeric') THEN 'number'
                WHEN e.typname IN ('text', 'varchar', 'name', 'char') OR e.typtype = 'e' THEN 'text'
                WHEN e.typname IN ('timestamp', 'timestamptz') THEN 'timestamp'
                WHEN e.typname IN ('vector', 'halfvec') THEN 'vector'
                WHEN e.typname IN ('bool', 'date', 'time', 'interval', 'uuid') THEN e.typname::text
                ELSE coalesce('{"float4": "real", "bpchar": "padded", "citext": "caseless", "bytea": "bytes"}'::jsonb
                              ->> e.typname::text, 'other') END COLLATE "default",
           format_type(t.oid, -1), c.declared::regtype::text, c.modifier
    FROM typed c JOIN pg_type t ON t.oid = c.type AND t.typtype <> 'd'
    JOIN pg_type e ON e.oid = CASE t.typcategory WHEN 'A' THEN t.typelem ELSE t.oid END
    ORDER BY c.place;
END $$;

-- Unlike to_regclass, this needs no rights on the table's schema.
CREATE OR REPLACE FUNCTION knn._source(recipe jsonb) RETURNS oid STABLE
RETURN (SELECT c.oid FROM parse_ident(recipe ->> 'table') parts, pg_namespace n, pg_class c
        WHERE nspname = parts[1]::name AND relnamespace = n.oid AND relname = parts[2]::name);

-- The recipe, with the types that its columns have now.
CREATE OR REPLACE FUNCTION knn._retyped(recipe jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    used record;
BEGIN
    FOR used IN
        SELECT u.path, u.spec || jsonb_build_object('form', c.form, 'type', c.type, 'declared', c.declared) AS spec
        FROM knn._uses(recipe) u JOIN knn._columns(knn._source(recipe)) c ON c.name = u.spec ->> 'name'
        WHERE (c.type, c.declared) <> (u.spec ->> 'type', u.spec ->> 'declared')
    LOOP
        recipe := jsonb_set(recipe, used.path, used.spec);
    END LOOP;
    RETURN recipe;
END $$;

-- What given keys are cast to. An integer too large for the column then finds nothing, instead of failing.
CREATE OR REPLACE FUNCTION knn._key_type(spec jsonb) RETURNS text IMMUTABLE
RETURN CASE WHEN spec ->> 'type' IN ('smallint', 'integer', 'bigint') THEN 'bigint'
            WHEN spec ->> 'type' = 'character varying' THEN 'text' ELSE spec ->> 'type' END;

-- Never the key's own type, which could then not be dropped.
CREATE OR REPLACE FUNCTION knn._stored_type(spec jsonb) RETURNS text IMMUTABLE
RETURN CASE knn._key_type(spec) WHEN 'bigint' THEN 'bigint' ELSE 'text' END;

-- A model's code serves every type of one family.
CREATE OR REPLACE FUNCTION knn._type_family(role text, spec jsonb) RETURNS text IMMUTABLE
RETURN CASE WHEN role IN ('key', 'where_columns') THEN knn._key_type(spec)
            WHEN spec ->> 'form' IN ('number', 'real') THEN 'number'
            WHEN spec ->> 'form' IN ('text', 'padded') THEN 'text'
            WHEN spec ->> 'form' IN ('date', 'timestamp') THEN 'date'
            WHEN spec ->> 'form' = 'other' THEN spec ->> 'type'
            ELSE spec ->> 'form' END || repeat('[]', (spec ->> 'type' LIKE '%[]')::integer);

-- The first column that is gone, or that changed its type beyond what the model can follow:
-- with its present code or, if `rewriting`, with new code.
CREATE OR REPLACE FUNCTION knn._misfit(recipe jsonb, rewriting boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT format('column "%s" of %s ', u.spec ->> 'name', recipe ->> 'table') || CASE
            WHEN c.name IS NULL THEN 'was renamed or dropped'
            WHEN c.form = 'vector' AND u.spec ->> 'kind' = 'vector' THEN format('now has %s dimensions', c.modifier)
            ELSE format('changed from %s to %s', u.spec ->> 'declared', c.declared) END
        FROM (SELECT * FROM knn._uses(recipe) WITH ORDINALITY WHERE role <> 'groups') u
        LEFT JOIN knn._columns(knn._source(recipe)) c ON c.name = u.spec ->> 'name'
        LEFT JOIN knn._kinds k ON k.name = CASE
            WHEN u.role <> 'targets' THEN u.spec ->> 'kind'
            WHEN recipe ->> 'task' = 'classification' THEN 'category' END
        WHERE c.name IS NULL OR c.form = 'vector' AND c.modifier NOT IN (-1, (u.spec -> 'dims')::integer)
           OR knn._type_family(u.role, u.spec) <> knn._type_family(u.role, to_jsonb(c)) AND NOT (rewriting AND CASE
                WHEN u.role = 'where_columns' THEN true
                WHEN u.role IN ('key', 'same') THEN c.form NOT IN ('other', 'vector') AND c.type NOT LIKE '%[]'
                ELSE coalesce(c.form = ANY (k.forms) AND k.is_array = (c.type LIKE '%[]'), false) END)
        ORDER BY u.ordinality LIMIT 1);
END $$;
