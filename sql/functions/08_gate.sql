-- Who may use a model, and whether its table is the very one that was last checked.

-- A table with its partitions or heirs.
CREATE OR REPLACE FUNCTION knn._family(source oid) RETURNS SETOF oid
LANGUAGE sql STABLE ROWS 5 AS $$
    WITH RECURSIVE family (member) AS (
        SELECT source UNION SELECT inhrelid FROM pg_catalog.pg_inherits JOIN family ON inhparent = member)
    SELECT member FROM family
$$;

-- The relations with row-level security among a table or view and those that it reads. No policy applies to the rows
-- that a materialized view has stored.
CREATE OR REPLACE FUNCTION knn._find_secured_relations(source oid) RETURNS SETOF oid
LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE input (relation) AS (
        SELECT source
        UNION
        SELECT dependency.refobjid FROM input, LATERAL (
            SELECT refobjid FROM pg_rewrite rule
            JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = rule.oid
            WHERE ev_class = relation AND ev_type = '1' AND refclassid = 'pg_class'::regclass
              AND (SELECT relkind FROM pg_class WHERE oid = relation) = 'v' OFFSET 0) dependency)
    SELECT relation FROM input WHERE (SELECT relrowsecurity FROM pg_class WHERE oid = relation);
END $$;

CREATE OR REPLACE FUNCTION knn._has_row_security(source oid) RETURNS boolean STABLE
RETURN EXISTS (SELECT FROM knn._find_secured_relations(source));

-- Whether row-level security may hide rows of this table or view from the caller.
CREATE OR REPLACE FUNCTION knn._is_restricted(source oid) RETURNS boolean STABLE
RETURN EXISTS (SELECT FROM knn._find_secured_relations(source) relation WHERE row_security_active(relation));

-- Whether a model's fit holds a single row's value or a label's effect.
CREATE OR REPLACE FUNCTION knn._fit_reveals_rows(recipe jsonb) RETURNS boolean STABLE
RETURN knn._has_shapes(recipe) OR EXISTS (
    SELECT FROM knn._features(recipe) f
    WHERE f.kind = 'number' AND f.coordinate IS NULL AND (f.scaling).name IN ('minmax', 'robust'));

-- Whether roles under row-level security are denied the model.
CREATE OR REPLACE FUNCTION knn._is_fit_private(recipe jsonb) RETURNS boolean STABLE
RETURN knn._fit_reveals_rows(recipe) AND NOT recipe @> '{"shared_fit": true}';

CREATE OR REPLACE FUNCTION knn._describe_private_fit(model text, OUT message text, OUT hint text) STABLE
RETURN (format('Roles under row-level security cannot use model "%s", because its fit can reveal hidden rows', model),
    format('To allow that, have its owner run: SELECT knn.share_fit(%L);', model));

-- They sort last, so that the one that fires before a write sees the row as other triggers leave it.
CREATE OR REPLACE FUNCTION knn._triggers(id text) RETURNS name[] IMMUTABLE
RETURN ARRAY[('zzzz_knn_' || id || '_after')::name, ('zzzz_knn_' || id || '_before')::name];

-- Each change to a column or a trigger writes a new version of its row in the catalog, and each rewrite a new file.
-- A model without an index gives no id: only its columns count.
CREATE OR REPLACE FUNCTION knn._stamp_of(source oid, names text[], id text) RETURNS knn._stamp
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    stamp knn._stamp;
    columns text;
    triggers text;
    has_own_types boolean;
    has_children boolean;
    has_virtual boolean;
BEGIN
    SELECT t.*, a.*, EXISTS (SELECT FROM pg_inherits WHERE inhparent = source)
    INTO stamp.home, triggers, stamp.types, columns, has_own_types, has_virtual, has_children
    FROM (SELECT min(oid), bit_xor(hashtextextended(concat(xmin, ctid), 0)) FROM pg_trigger
          WHERE tgrelid = source AND tgname = ANY (knn._triggers(id))) t,
         (SELECT array_agg(atttypid), sum(hashtidextended(ctid, xmin::text::bigint)),
                 bool_or(atttypid >= 16384), bool_or(attgenerated = 'v')
          FROM (SELECT xmin, ctid, atttypid, attgenerated FROM pg_attribute
                WHERE attrelid = source AND attnum > 0 AND attname = ANY (names) ORDER BY attnum) used) a;
    IF has_own_types THEN  -- Enums, also under domains and arrays.
        columns := columns || ARRAY(
            WITH RECURSIVE beneath (type) AS (
                SELECT unnest(stamp.types)
                UNION SELECT (SELECT greatest(typbasetype, typelem) FROM pg_type WHERE oid = type) FROM beneath)
            SELECT concat(e.xmin, e.ctid)
            FROM beneath, LATERAL (SELECT xmin, ctid, oid FROM pg_enum WHERE enumtypid = type OFFSET 0) e
            ORDER BY e.oid)::text;
    END IF;
    columns := hashtextextended(columns, 0);
    IF id IS NULL THEN
        stamp.members := ARRAY[concat_ws(' ', source, columns)];
        stamp.home := source;
        RETURN stamp;
    ELSIF NOT has_children THEN
        stamp.members := ARRAY[concat_ws(' ', source, pg_relation_filenode(source), columns, triggers)];
        RETURN stamp;
    END IF;
    stamp.members := ARRAY(
        SELECT concat_ws(' ', member, pg_relation_filenode(member), columns,
            (SELECT bit_xor(hashtextextended(concat(xmin, ctid), 0)) FROM pg_trigger
             WHERE tgrelid = member AND tgname = ANY (knn._triggers(id))),
            CASE WHEN has_virtual THEN (SELECT max(oid) FROM pg_attrdef WHERE adrelid = member) END)
        FROM knn._family(source) member ORDER BY member);
    RETURN stamp;
END $$;

-- Any role can put the trigger on a table of its own that has taken the name. So a table with an owner that the
-- store does not know counts only if it still has the very trigger that the store last saw, if it saw one.
CREATE OR REPLACE FUNCTION knn._has_trigger(source oid, id text) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    attached record;
BEGIN
    SELECT min(t.oid) AS trigger, bool_or(proowner = knn._owner(source)) IS TRUE AS ours INTO attached
    FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid JOIN pg_namespace n ON n.oid = pronamespace
    WHERE tgrelid = source AND tgname = ANY (knn._triggers(id)) AND proname = id || '_record' AND nspname = 'knn_store';
    IF attached.trigger IS NOT NULL AND NOT attached.ours
       AND to_regclass(format('knn_store.%I', id || '_home')) IS NOT NULL THEN
        EXECUTE format('SELECT coalesce(home = $1, true) OR table_owner = $2 FROM knn_store.%I', id || '_home')
        INTO attached.ours USING attached.trigger, pg_get_userbyid(knn._owner(source));
    END IF;
    RETURN attached.ours IS TRUE;
END $$;

-- Whether the table of this name is the model's. Without triggers to tell by, it is the very one that was last seen, or
-- one of the same owner, as when a view is made anew.
CREATE OR REPLACE FUNCTION knn._is_attached(recipe jsonb, id text) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source oid := knn._source(recipe);
    ours boolean;
BEGIN
    IF knn._has_index(recipe) THEN
        RETURN knn._has_trigger(source, id);
    ELSIF to_regclass(format('knn_store.%I', id || '_home')) IS NOT NULL THEN
        EXECUTE format('SELECT home = $1 OR table_owner = $2 FROM knn_store.%I', id || '_home')
        INTO ours USING source, pg_get_userbyid(knn._owner(source));
    END IF;
    RETURN coalesce(ours OR knn._owner(source) = knn._store_owner(id), false);
END $$;

-- A member of the table's inheritance tree whose rows can change without firing the table's triggers, if there is one.
CREATE OR REPLACE FUNCTION knn._find_unwatchable_relation(source oid) RETURNS regclass STABLE
RETURN (SELECT min(m.oid) FROM knn._family(source) member JOIN pg_class m ON m.oid = member
        WHERE relkind NOT IN ('r', 'p') OR relpersistence <> 'p' OR m.oid <> source AND NOT relispartition);

CREATE OR REPLACE FUNCTION knn._can_be_watched(source oid) RETURNS boolean STABLE
RETURN knn._find_unwatchable_relation(source) IS NULL;

-- Why some rows of the table can change without being logged, if they can.
CREATE OR REPLACE FUNCTION knn._unwatched(source oid, id text) RETURNS text STABLE
RETURN coalesce(knn._find_unwatchable_relation(source) || ' can change without firing a trigger', (
    SELECT format('its triggers on %s are missing or not always enabled', member::regclass)
    FROM knn._family(source) member
    WHERE 2 > (SELECT count(*) FROM pg_trigger
               WHERE tgrelid = member AND tgname = ANY (knn._triggers(id)) AND tgenabled = 'A')
      AND source IS NOT NULL
    LIMIT 1));

-- Why the model cannot answer at all, if it cannot. `places` are the numbers that its columns had by name when
-- `home` was its trigger: they tell when another column has taken the name of one.
CREATE OR REPLACE FUNCTION knn._damage(id text, recipe jsonb, home oid, places jsonb) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source oid := knn._source(recipe);
BEGIN
    IF NOT knn._is_attached(recipe, id) THEN
        RETURN format('table %s was renamed, dropped or replaced', recipe ->> 'table');
    END IF;
    RETURN coalesce((
        SELECT format('column "%s" of %s was renamed or dropped', name, recipe ->> 'table')
        FROM unnest(knn._names(recipe)) WITH ORDINALITY used (name, nth)
        LEFT JOIN pg_attribute ON attrelid = source AND attname = name
        WHERE attnum IS DISTINCT FROM (places -> name)::smallint
          AND EXISTS (SELECT FROM pg_trigger WHERE oid = home AND tgrelid = source AND tgname = ANY (knn._triggers(id)))
        ORDER BY nth LIMIT 1), knn._misfit(recipe, false));
END $$;

CREATE OR REPLACE FUNCTION knn._get_column_numbers(source oid, recipe jsonb) RETURNS jsonb STABLE
RETURN (SELECT jsonb_object_agg(attname, attnum) FROM pg_attribute
        WHERE attrelid = source AND attname IN (SELECT spec ->> 'name' FROM knn._uses(recipe)));

CREATE OR REPLACE FUNCTION knn._changed(model text) RETURNS boolean STABLE
RETURN knn._fail('KN001',
    format('%s changed after this transaction began', coalesce('Model "' || model || '"', 'The model')),
    'Try again in a new transaction.' || CASE WHEN EXISTS (SELECT FROM pg_subscription_rel)
        THEN ' If it was replaced on a publisher, first call knn.maintain() here.'
            ELSE ' If this lasts, see knn.status.' END);

-- Raises unless the model can answer and the caller may read its columns. `restricted`: row-level security applies.
-- Unless the table is the one that was `checked`, its columns may have new types, and `space` is then for those.
CREATE OR REPLACE FUNCTION knn._admit(
    id text, watched boolean, source_name text, names text[], checked text[], home oid, places jsonb, scaling jsonb,
    is_fit_private boolean, OUT restricted boolean, OUT trusted boolean, OUT stamp knn._stamp, OUT space knn._space)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source oid := to_regclass(source_name);
    recipe jsonb;
    problem text;
BEGIN
    stamp := knn._stamp_of(source, names, CASE WHEN watched THEN id END);
    trusted := stamp.members = checked OR stamp.members <@ checked;
    IF NOT trusted THEN
        recipe := coalesce((SELECT r.recipe FROM knn._recipes r WHERE r.id = _admit.id), to_jsonb(knn._changed(NULL)));
        problem := knn._damage(id, recipe, home, places);
        IF problem IS NOT NULL THEN
            PERFORM knn._fail('55000', format('Model "%s" is broken: %s', recipe ->> 'name', problem),
                format('Refresh the model to follow %sa new type, or else create it again.',
                    CASE WHEN watched THEN 'a rename or ' END));
        END IF;
    END IF;
    IF NOT has_table_privilege(source, 'SELECT') THEN
        problem := (SELECT string_agg(quote_ident(name), ', ') FROM unnest(names) name
                    WHERE NOT has_column_privilege(source, name, 'SELECT'));
        IF problem IS NOT NULL THEN
            PERFORM knn._fail('42501',
                format('Role %I may not read what model "%s" reads', current_user,
                    (SELECT name FROM knn._recipes r WHERE r.id = _admit.id)),
                format('It needs: GRANT SELECT (%s) ON %s TO %I.', problem, source::regclass, current_user));
        END IF;
    END IF;
    restricted := row_security_active(source);
    IF NOT watched AND NOT restricted THEN
        restricted := knn._is_restricted(source);
    END IF;
    IF restricted AND is_fit_private THEN
        PERFORM knn._fail('42501', denial.message, denial.hint)
        FROM knn._describe_private_fit((SELECT name FROM knn._recipes r WHERE r.id = _admit.id)) denial;
    ELSIF NOT trusted THEN  -- Only after the checks: a caller can make a query's parameters appear in its log.
        space := knn._space_of(knn._retyped(recipe), scaling);
    END IF;
END $$;

-- Functions that run as a model's owner cannot see who calls them, so the gate hands out a ticket for them. It is
-- good for one statement. The secret changes whenever the index does, so it opens only what was stored beside it.
CREATE OR REPLACE FUNCTION knn._ticket(secret uuid) RETURNS bytea STABLE
RETURN sha256(uuid_send(secret) || timestamptz_send(statement_timestamp()) || int4send(pg_backend_pid()));

-- Distinguishes the client's statements within a transaction.
CREATE OR REPLACE FUNCTION knn._get_statement_id() RETURNS text STABLE
RETURN date_part('epoch', statement_timestamp())::numeric::text;

-- Whether this statement is writing rows whose keys could not be known before they were written.
CREATE OR REPLACE FUNCTION knn._writing_unseen(id text) RETURNS boolean STABLE
RETURN coalesce(current_setting('knn.unseen_' || id, true), '') <> ''
    AND current_setting('knn.unseen_' || id, true) = knn._get_statement_id();

-- A table that was rewritten after a snapshot was taken looks empty to it.
CREATE OR REPLACE FUNCTION knn._check_snapshot(source regclass) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM knn._fail('KN001', format('Table %s was rewritten after this search began', source), 'Try again.')
    FROM knn._family(source) member JOIN pg_catalog.pg_class ON oid = member
    WHERE relfilenode <> pg_relation_filenode(oid);
END $$;
