-- A search's keys and group, spelled as the table spells them.

CREATE OR REPLACE FUNCTION knn._template_arguments() RETURNS text IMMUTABLE RETURN $template$
-- Of these keys, those that the caller sees in the table.
CREATE OR REPLACE FUNCTION {m}_spelled(given text[]) RETURNS text[]
LANGUAGE plpgsql STABLE STRICT AS $body$
#variable_conflict use_variable
DECLARE
    keys {key_type}[];
BEGIN
    keys := knn._typed(CASE WHEN {composite} THEN knn._composite(given, {key_names}, {key_types}) ELSE given END,
        keys, 'A key', {key_name});
    RETURN ARRAY(SELECT _f.* FROM {each_of:keys} LATERAL (
        SELECT {key_text} FROM {source} _s WHERE {picked:keys} OFFSET 0) _f);
END $body$;

CREATE OR REPLACE FUNCTION {m}_labels(query jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $body$
#variable_conflict use_variable
BEGIN
    IF (jsonb_typeof(query) = 'object' AND query ?& {same}) IS NOT TRUE THEN
        PERFORM knn._predicate({source_name}, knn._same({same}, query));  -- It says what is wrong.
    END IF;
    IF NOT {same_is_plain} THEN
        query := knn._canonicalize_query(query, {same}, {same_types});
    END IF;
    BEGIN
        RETURN (SELECT {labels} FROM jsonb_to_record(query) _s ({same_columns}));
    EXCEPTION WHEN data_exception THEN
        PERFORM knn._predicate({source_name}, knn._same({same}, query));
        RAISE;
    END;
END $body$;
$template$;
