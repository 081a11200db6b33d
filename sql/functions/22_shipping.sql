-- Taking a model to another database. Exports live on in migrations, so every later release must read them.

-- SQL takes a recipe and a fit on trust, so an export carries proof that Python's checks still hold for it.
CREATE OR REPLACE FUNCTION knn._checksum(export jsonb) RETURNS text STABLE
RETURN left(encode(sha256(convert_to(
    (export #- '{checksum}' #- '{recipe, name}' #- '{recipe, table}')::text, 'UTF8')), 'hex'), 16);

-- The recipe, and as much of the fit as decides the answers. How rows are sketched only decides the speed, and is
-- fitted where the model arrives. SQL cannot fit a basis, so that goes along unless it could give rows or labels away.
CREATE OR REPLACE FUNCTION knn._export(model text) RETURNS jsonb
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp SET extra_float_digits = 1 AS $$
DECLARE
    entry knn._catalog := knn._model(model);
    recipe jsonb := knn._retyped(entry.recipe) || '{"pinned": true}';
    fit knn._fit;
    used record;
    export jsonb;
BEGIN
    IF entry.layout IS NOT NULL THEN  -- The gate refuses a broken model, and a role that may not read its columns.
        EXECUTE format('SELECT knn._check_manager($1, $2) FROM knn_store.%s_gate', entry.id) USING entry.id, model;
        PERFORM knn._fail('42501', format('Row-level security hides some of the fit of model "%s"', model),
            format('Export it as role %s.', knn._store_owner(entry.id)::regrole))
        WHERE row_security_active(knn._source(recipe)) AND NOT pg_has_role(knn._store_owner(entry.id), 'USAGE');
    END IF;
    fit := knn._fit_of(entry);
    PERFORM knn._fail('55000', format('Model "%s" has no fit to export', model),
        'Refresh it once its table has rows, or pin its scaling.') WHERE fit.scaling IS NULL;
    FOR used IN  -- Where an extension lies is no part of a model.
        SELECT path, spec, type || repeat('[]', (spec ->> 'type' LIKE '%[]')::integer) AS type FROM knn._uses(recipe)
        JOIN (VALUES ('vector', 'vector'), ('caseless', 'citext')) plain (form, type) ON form = spec ->> 'form'
    LOOP
        recipe := jsonb_set(recipe, used.path,
            used.spec || jsonb_build_object('type', used.type, 'declared', used.type));
    END LOOP;
    export := jsonb_build_object('format', knn.format_version(), 'recipe', recipe, 'scaling', fit.scaling,
        -- Without an index, each search counts the classes.
        'class_weights', CASE WHEN knn._has_index(recipe) OR recipe -> 'class_weight' = '{}' THEN fit.class_weights END)
        || CASE WHEN fit.basis IS NOT NULL AND fit.sketching -> 'rows' >= '1000' AND fit.sketching -> 'known' = '[]'
           THEN jsonb_build_object('sketching', (knn._refit(recipe, fit)).sketching - 'graph' || '{"rows": 1000}',
               'basis', ARRAY(SELECT axis::real[] FROM unnest(fit.basis) axis))
           ELSE '{}' END;
    RETURN export || jsonb_build_object('checksum', knn._checksum(export));
END $$;

-- What a refresh from Python keeps of an exported model, whose columns may have new names and types in `recipe`.
CREATE OR REPLACE FUNCTION knn._pinned_fit(model knn._catalog, recipe jsonb) RETURNS knn._fit
LANGUAGE plpgsql STABLE AS $$
DECLARE
    fit knn._fit := knn._fit_of(model);
BEGIN
    PERFORM knn._pin_is_gone(recipe) WHERE fit.scaling IS NULL;
    PERFORM knn._fail('55000', format('The pinned fit of model "%s" does not suit its columns'' new types', model.name),
        'Create it again.')
    WHERE ARRAY(SELECT (place, kind, dims) FROM knn._features(recipe))
       <> ARRAY(SELECT (place, kind, dims) FROM knn._features(model.recipe));
    RETURN fit;
END $$;

-- The recipe for this database's table, if that can serve it.
CREATE OR REPLACE FUNCTION knn._adopted(recipe jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source oid := knn._source(recipe);
    key text[] := knn._key_names(recipe -> 'key');
    problem text := CASE WHEN source IS NULL THEN format('there is no table %s', recipe ->> 'table')
        ELSE replace(knn._misfit(recipe, true), 'was renamed or dropped', 'does not exist') END;
BEGIN
    IF problem IS NULL AND knn._has_index(recipe) AND knn._key_index(source, key) IS NULL AND NOT EXISTS (
        SELECT FROM pg_index WHERE indrelid = source AND indisvalid AND indpred IS NULL AND key <@ ARRAY(
            SELECT attname::text FROM pg_attribute
            WHERE attrelid = source AND attnum = ANY (indkey[: least(cardinality(key), indnkeyatts) - 1]))) THEN
        problem := format('its key (%s) has no index to find rows by', array_to_string(key, ', '));
    END IF;
    PERFORM knn._fail(CASE WHEN source IS NULL THEN '42P01' ELSE '42703' END,
        format('Model "%s" cannot be imported: %s', recipe ->> 'name', problem),
        'First make the table like the one that it was exported from.') WHERE problem IS NOT NULL;
    recipe := knn._retyped(recipe);
    PERFORM knn._sql_where(recipe);  -- It raises if a table that it looks into is missing.
    RETURN recipe;
END $$;

-- Whether its table or its columns have changed so that it no longer answers.
CREATE OR REPLACE FUNCTION knn._is_broken(model knn._catalog) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF model.layout IS NOT NULL THEN
        EXECUTE format('SELECT restricted FROM knn_store.%s_gate', model.id);
    END IF;
    RETURN false;
EXCEPTION WHEN object_not_in_prerequisite_state THEN
    RETURN true;
END $$;

-- Gives a model another recipe and class weights, and keeps its index, if that serves them too. Returns whether it did.
CREATE OR REPLACE FUNCTION knn._amend(old knn._catalog, recipe jsonb, fit knn._fit) RETURNS boolean
LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    unindexed constant text[] :=
        '{k, weights, class_weight, task, learned, chosen, scoring, automatic, pinned, left_out, shared_fit,
          calibration, restricted_auto}';
    present knn._fit := knn._fit_of(old);
    kept record;
    layout jsonb;
BEGIN
    IF (knn._retyped(old.recipe) - unindexed = recipe - unindexed AND present.scaling = fit.scaling
        AND pg_relation_size(knn._part(old.id, 'cells_' || (old.layout ->> 'side'))) > 0
        AND pg_has_role(knn._store_owner(old.id), 'USAGE') AND NOT knn._is_subscribed(old.id)) IS NOT TRUE THEN
        RETURN false;
    END IF;
    PERFORM knn._claim(old.id, old.name);
    PERFORM knn._changed(old.name) WHERE NOT EXISTS (
        SELECT FROM knn._recipes r WHERE r.id = old.id AND r.layout = old.layout);
    EXECUTE format('SELECT at, graph FROM knn_store.%s_fit', old.id) INTO kept;
    present.class_weights := fit.class_weights;
    layout := knn._set_fit(old.id, recipe, old.layout ->> 'side', present);
    EXECUTE format('UPDATE knn_store.%s_fit SET (at, graph) = ($1, $2) WHERE one', old.id) USING kept.at, kept.graph;
    PERFORM knn._publish(old.id, recipe, layout, old.id);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION knn.import(model jsonb, seconds float8 DEFAULT 10) RETURNS text
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline timestamptz := knn._deadline(seconds);
    called text := model #>> '{recipe, name}';
    recipe jsonb;
    fit knn._fit;
    old knn._catalog;
    present knn._fit;
BEGIN
    IF model -> 'format' > to_jsonb(knn.format_version()) THEN
        PERFORM knn._fail('22023', format('Model "%s" was exported by a later release', called), 'Run knn-pg upgrade.');
    ELSIF (jsonb_typeof(model #> '{recipe, name}') = 'string' AND octet_length(called) BETWEEN 1 AND 63
           AND model #>> '{recipe, table}' ~ '^"([^"]|"")+"[.]"([^"]|"")+"$'
           AND model ->> 'checksum' = knn._checksum(model)) IS NOT TRUE THEN
        PERFORM knn._fail('22023', 'This is no exported model, or it was edited', 'Change the model itself, and '
            || 'export it again. Only its name, of up to 63 bytes, and its "schema"."table" may be edited.');
    END IF;
    recipe := knn._adopted(model -> 'recipe');
    fit := (model -> 'scaling', model -> 'sketching',
        nullif(ARRAY(SELECT jsonb_array_elements_text(model -> 'basis')), '{}')::knn._vector[],
        nullif(model -> 'class_weights', 'null'), NULL);
    FOR attempt IN 1 .. 5 LOOP
        BEGIN
            SELECT * INTO old FROM knn._catalog c WHERE c.name = called;
            PERFORM knn._check_manager(old.id, called) WHERE old.id IS NOT NULL;
            IF knn._can_keep(old, recipe) AND NOT knn._is_broken(old) THEN
                present := knn._fit_of(old);
                IF (knn._retyped(old.recipe), present.scaling, present.class_weights)
                   IS NOT DISTINCT FROM (recipe, fit.scaling, fit.class_weights) THEN
                    RETURN 'Unchanged.';
                END IF;
                EXIT WHEN knn._amend(old, recipe, fit);
            END IF;
            PERFORM knn._check_source(recipe);
            PERFORM knn._rebuild(old, recipe, knn._refit_and_release(recipe, fit), 30);
            EXIT;
        EXCEPTION WHEN SQLSTATE 'KN001' THEN  -- Another deployment got there first, perhaps with this very model.
            IF attempt = 5 OR current_setting('transaction_isolation') <> 'read committed' THEN
                RAISE;
            END IF;
        END;
    END LOOP;
    deadline := knn._sparing_writers(deadline);
    -- A store that it replaced is left to knn.maintain: dropping its triggers would lock readers out until the commit.
    RETURN CASE WHEN old.id IS NULL THEN 'Created.' ELSE 'Replaced.' END || CASE
        WHEN (knn._upkeep((knn._model(called)).id, deadline)).done THEN '' ELSE ' knn.maintain finishes its index.' END;
END $$;
COMMENT ON FUNCTION knn.import IS 'Create or replace a model from what knn-pg export wrote, unless it is there already';
