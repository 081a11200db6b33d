-- From format 2, after the code is replaced.
IF _initial_format = 2 THEN
    DECLARE
        model record;
    BEGIN
        FOR model IN SELECT id, recipe FROM knn._recipes WHERE knn._store_owner(id) IS NOT NULL LOOP
            EXECUTE format('UPDATE knn_store.%s_fit SET is_private = $1 WHERE one', model.id)
            USING knn._is_fit_private(model.recipe);
            -- Format 2 did not look for row-level security beneath a view.
            PERFORM knn._secure(model.id, true) WHERE knn._is_exposed(model.id, knn._source(model.recipe));
            -- The sketches of empty sets changed under cosine, and format 2 read some temporal values in `where`
            -- without their offset or by the session's settings.
            -- Searches scan until maintenance has reconciled the index.
            IF model.recipe @> '{"metric": "cosine", "features": [{"kind": "tags"}]}'
               OR model.recipe ->> 'where' ~ '[0-9]:[0-9.]+[-+][0-9]'
               OR model.recipe @? '$.where_columns[*].type ? (@ like_regex "date|time|interval|range")' THEN
                EXECUTE format('UPDATE knn_store.%s_state SET seen = ''{}'', checked = ''{}'' WHERE one', model.id);
            END IF;
            EXECUTE format('DROP FUNCTION knn_store.%s_ring, knn_store.%1$s_writers_share', model.id);
        END LOOP;
        DROP FUNCTION knn._is_uncommitted, knn._empty_side, knn._has_rung, knn._guard, knn._set_rights, knn._places;
        DROP FUNCTION knn._narrow(text, text, text, text, text, text, boolean, anyarray, boolean, knn._point, boolean,
            integer, float8, integer, float8, float8, text[], boolean),
            knn._membership(text, text, text, jsonb, boolean), knn._composite(text[], text[]),
            knn._sql_until(text[], float8);
        -- Only the views of stores that serve no model still call it.
        DROP FUNCTION knn._admit(text, boolean, text, text[], text[], oid, jsonb, jsonb) CASCADE;
    END;
END IF;
