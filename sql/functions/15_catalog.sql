-- Which models there are, and who may change them.

CREATE OR REPLACE FUNCTION knn._owner(relation oid) RETURNS oid STABLE
RETURN (SELECT relowner FROM pg_class WHERE oid = relation);

CREATE OR REPLACE FUNCTION knn._part(id text, part text) RETURNS oid STABLE
RETURN (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = 'knn_store' AND relname = (id || '_' || part)::name);

CREATE OR REPLACE FUNCTION knn._store_owner(id text) RETURNS oid STABLE RETURN knn._owner(knn._part(id, 'bell'));

-- Every store. A dump without data has no recipes, so each store keeps a copy of its own as a comment.
CREATE OR REPLACE FUNCTION knn._stores() RETURNS TABLE (id text, recipe jsonb, source oid)
LANGUAGE plpgsql STABLE ROWS 5 SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    note text;
BEGIN
    FOR id, note IN
        SELECT left(relname, 13), obj_description(oid, 'pg_class') FROM pg_class
        WHERE relnamespace = 'knn_store'::regnamespace AND relname ~ '^m[0-9a-f]{12}_bell$' ORDER BY oid
    LOOP
        BEGIN
            recipe := note;
            source := knn._source(recipe);
        EXCEPTION WHEN data_exception THEN
            SELECT NULL, NULL INTO recipe, source;
        END;
        RETURN NEXT;
    END LOOP;
END $$;

-- A model without a layout was restored without its data. Nothing in its store is run or read.
CREATE OR REPLACE VIEW knn._catalog AS
SELECT name, id, recipe, layout FROM knn._recipes
UNION ALL (
    SELECT DISTINCT ON (1) s.recipe ->> 'name', s.id, s.recipe, NULL FROM knn._stores() s
    WHERE jsonb_typeof(s.recipe -> 'name') = 'string' AND s.recipe ->> 'table' NOT LIKE '"knn\_store".%'
      AND NOT EXISTS (SELECT FROM knn._recipes r WHERE r.id = s.id OR r.name = s.recipe ->> 'name')
      AND knn._is_attached(s.recipe, s.id));

-- Users' views may depend on it, so it can only gain columns, at its end.
CREATE OR REPLACE VIEW knn.models AS
SELECT name COLLATE "C" AS name,
       recipe ->> 'table' AS "table",
       array_to_string(knn._key_names(recipe -> 'key'), ', ') AS key,
       ARRAY(SELECT jsonb_path_query(recipe, '$.features[*].name') #>> '{}') AS features,
       (SELECT string_agg(each #>> '{}', ', ') FROM jsonb_path_query(recipe, '$.targets[*].name') each) AS target,
       recipe ->> 'task' AS task,
       jsonb_path_query_first(recipe, '$.k ? (@ >= 1 && @ <= 10000)')::integer AS k,
       recipe ->> 'metric' AS metric,
       recipe ->> 'weights' AS weights,
       knn._store_owner(id)::regrole::text AS owner
FROM knn._catalog;
COMMENT ON VIEW knn.models IS 'Every model in this database';

CREATE OR REPLACE FUNCTION knn._model(model text) RETURNS knn._catalog
LANGUAGE plpgsql STABLE AS $$
DECLARE
    entry knn._catalog;
BEGIN
    SELECT * INTO entry FROM knn._catalog WHERE name = model LIMIT 1;
    PERFORM knn._fail('42704', format('There is no model "%s"', model),
        coalesce('These exist: ' || (SELECT string_agg(name, ', ' ORDER BY name COLLATE "C") FROM knn._catalog) || '.',
                 'Create one with create_model, or knn-pg create.')
        || CASE WHEN EXISTS (SELECT id FROM knn._stores() EXCEPT SELECT id FROM knn._catalog)
                THEN ' An unfinished build has left triggers, which knn.maintain removes.' ELSE '' END)
    WHERE NOT FOUND;
    RETURN entry;
END $$;

-- What a client needs to know of a model. Later releases keep all that a client searches by: this function,
-- knn._columns, knn._sql_row, and each store's search, gate and changes. `format` is not the schema's version,
-- but that of the oldest client that may compute by itself.
CREATE OR REPLACE FUNCTION knn._describe(model text) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    entry record;
    recipe jsonb;
BEGIN
    -- Planning the whole catalog would take a new connection longer than all the rest.
    SELECT r.id, r.recipe, r.layout INTO entry FROM knn._recipes r WHERE name = model;
    IF NOT FOUND THEN
        SELECT c.id, c.recipe, c.layout INTO entry FROM knn._catalog c WHERE name = model;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
    END IF;
    recipe := knn._retyped(entry.recipe);
    RETURN jsonb_build_object('id', entry.id, 'recipe', recipe, 'key', knn._sql_key(recipe -> 'key'),
        'member', knn._sql_where_or(entry.recipe, 'true'), 'format', 3,
        'version', CASE WHEN entry.layout IS NOT NULL THEN concat(entry.layout ->> 'fit_id',
            (knn._stamp_of(knn._source(recipe), knn._names(recipe), entry.id)).types) END);
END $$;

-- A model follows its table's owner. Once it has no table, it belongs to the owner of its store.
CREATE OR REPLACE FUNCTION knn._manager(id text) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source oid := coalesce(
        (SELECT knn._source(r.recipe) FROM knn._recipes r WHERE r.id = _manager.id),
        (SELECT s.source FROM knn._stores() s WHERE s.id = _manager.id));
BEGIN
    RETURN coalesce(CASE WHEN knn._has_trigger(source, id) THEN knn._owner(source) END, knn._store_owner(id),
        knn._owner(source), knn._owner('knn._recipes'::regclass));
END $$;

CREATE OR REPLACE FUNCTION knn._check_manager(id text, model text) RETURNS boolean STABLE
RETURN pg_has_role(knn._manager(id), 'USAGE') OR knn._fail('42501',
    format('Model "%s" belongs to role %s', model, knn._manager(id)::regrole), 'Do this as that role.');

CREATE OR REPLACE FUNCTION knn._check_creator() RETURNS boolean STABLE
RETURN has_schema_privilege('knn_store', 'CREATE') OR knn._fail('42501',
    format('Role %I may not create models', current_user),
    format('Have an administrator run: GRANT CREATE ON SCHEMA knn_store TO %I;', current_user));

-- A row inserted here is checked as its caller, and then carried out as whoever installed knn_pg.
CREATE OR REPLACE VIEW knn._orders (action, id, recipe, layout, replaces) AS
SELECT NULL::text, NULL::text, NULL::jsonb, NULL::jsonb, NULL::text WHERE false;

CREATE OR REPLACE FUNCTION knn._check_order() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name text := NEW.recipe ->> 'name';
    source oid := knn._source(NEW.recipe);
BEGIN
    IF (CASE NEW.action
        WHEN 'grant' THEN pg_has_role(knn._owner(source), 'USAGE') AND (
            EXISTS (SELECT FROM knn._catalog c WHERE knn._source(c.recipe) = source AND knn._has_trigger(source, c.id))
            OR knn._check_creator())
        WHEN 'publish' THEN knn._check_creator() AND pg_has_role(knn._store_owner(NEW.id), 'USAGE')
            AND (NEW.replaces IS NULL OR knn._check_manager(NEW.replaces, name))
        WHEN 'drop' THEN knn._check_manager(NEW.id, name)
        WHEN 'sweep' THEN knn._check_manager(NEW.id, name) END AND NEW.id ~ '^m[0-9a-f]{12}$') IS NOT TRUE
    THEN
        PERFORM knn._fail('42501', format('Role %I may not change model "%s"', current_user, name),
            'Change it as the owner of its table.');
    END IF;
    RETURN NEW;
END $$;

CREATE OR REPLACE FUNCTION knn._carry_out_order() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    object record;
BEGIN
    IF TG_RELID <> 'knn._orders'::regclass THEN
        RETURN NULL;
    ELSIF NEW.action = 'grant' THEN
        EXECUTE format('GRANT CREATE ON SCHEMA knn_store TO %s', knn._owner(knn._source(NEW.recipe))::regrole);
    ELSIF NEW.action = 'publish' THEN
        INSERT INTO knn._recipes AS r VALUES (NEW.recipe ->> 'name', NEW.id, NEW.recipe, NEW.layout)
        ON CONFLICT (name) DO UPDATE SET (id, recipe, layout) = (NEW.id, NEW.recipe, NEW.layout)
            WHERE r.id = NEW.replaces;
        PERFORM knn._changed(NEW.recipe ->> 'name') WHERE NOT FOUND;
    ELSE
        -- Functions first: their triggers go with them, so the app's table is locked before its writers' log.
        FOR object IN SELECT * FROM knn._objects(NEW.id) ORDER BY name NOT LIKE '%\_record()', kind <> 'FUNCTION' LOOP
            EXECUTE format('DROP %s IF EXISTS %s CASCADE', object.kind, object.name);
        END LOOP;
        DELETE FROM knn._recipes WHERE id = NEW.id;
        -- Its builder may have finished since it was found abandoned.
        IF NEW.action = 'sweep' THEN
            PERFORM knn._changed(NULL) WHERE FOUND;
            INSERT INTO knn._recipes VALUES (NEW.id, NEW.id, '{}', '{}');  -- An older snapshot would not have seen it.
            DELETE FROM knn._recipes WHERE id = NEW.id;
        END IF;
    END IF;
    RETURN NEW;
END $$;

CREATE OR REPLACE TRIGGER first_check INSTEAD OF INSERT ON knn._orders
FOR EACH ROW EXECUTE FUNCTION knn._check_order();
CREATE OR REPLACE TRIGGER then_carry_out INSTEAD OF INSERT ON knn._orders
FOR EACH ROW EXECUTE FUNCTION knn._carry_out_order();

-- Triggers on a view stay silent in a session that plays the replica.
CREATE OR REPLACE FUNCTION knn._order(action text, id text, recipe jsonb, layout jsonb DEFAULT NULL,
    replaces text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    replica boolean := current_setting('session_replication_role') = 'replica';
BEGIN
    PERFORM set_config('session_replication_role', 'origin', true) WHERE replica;
    INSERT INTO knn._orders VALUES (action, id, recipe, layout, replaces);
    PERFORM set_config('session_replication_role', 'replica', true) WHERE replica;
END $$;
