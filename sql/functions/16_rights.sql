-- Owners, grants and row-level security of what knn_pg creates. Each function changes only what is wrong.

CREATE OR REPLACE FUNCTION knn._objects_in(space regnamespace, prefix text)
RETURNS TABLE (kind text, name text, short text, owner oid, acl aclitem[], secured boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE prokind WHEN 'a' THEN 'AGGREGATE' ELSE 'FUNCTION' END, oid::regprocedure::text,
           substr(proname, length(prefix) + 1), proowner, coalesce(proacl, acldefault('f', proowner)), NULL::boolean
    FROM pg_proc WHERE proname BETWEEN prefix::name AND (prefix || '~')::name AND pronamespace = space
    UNION ALL
    SELECT CASE relkind WHEN 'v' THEN 'VIEW' WHEN 'm' THEN 'MATERIALIZED VIEW' WHEN 'S' THEN 'SEQUENCE'
        ELSE 'TABLE' END,
           oid::regclass::text, substr(relname, length(prefix) + 1), relowner, relacl, relrowsecurity
    FROM pg_class WHERE relname BETWEEN prefix::name AND (prefix || '~')::name AND relnamespace = space
      AND relkind IN ('r', 'v', 'm', 'S')
$$;

CREATE OR REPLACE FUNCTION knn._objects(id text)
RETURNS TABLE (kind text, name text, short text, owner oid, acl aclitem[], secured boolean)
LANGUAGE sql STABLE AS $$ SELECT * FROM knn._objects_in('knn_store'::regnamespace, id || '_') $$;

-- Transfers an object to `new_owner` and grants `public_privilege` to PUBLIC. Grants to other roles are left alone.
CREATE OR REPLACE FUNCTION knn._apply_privileges(
    kind text, name text, owner oid, acl aclitem[], new_owner oid, public_privilege text)
RETURNS void LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    object_type text := CASE WHEN kind LIKE '%VIEW' THEN 'TABLE' WHEN kind = 'AGGREGATE' THEN 'FUNCTION' ELSE kind END;
    granted text[] := ARRAY(SELECT privilege_type FROM unnest(acl) item, aclexplode(ARRAY[item]) WHERE grantee = 0);
BEGIN
    IF public_privilege IS NOT NULL AND public_privilege <> ALL (granted) THEN
        EXECUTE format('GRANT %s ON %s %s TO PUBLIC', public_privilege, object_type, name);
    ELSIF public_privilege IS NULL AND 'EXECUTE' = ANY (granted) THEN  -- Postgres grants it on every new function.
        EXECUTE format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', name);
    END IF;
    IF NOT EXISTS (SELECT FROM unnest(acl) item, aclexplode(ARRAY[item]) WHERE grantee = owner) AND acl IS NOT NULL THEN
        EXECUTE format('GRANT ALL ON %s %s TO %s', object_type, name, owner::regrole);
    END IF;
    IF owner <> new_owner THEN
        EXECUTE format('ALTER %s %s OWNER TO %s', kind, name, new_owner::regrole);
    END IF;
END $$;

-- As GRANT and REVOKE name it.
CREATE OR REPLACE FUNCTION knn._format_grantee(grantee oid) RETURNS text STABLE
RETURN CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END;

CREATE OR REPLACE FUNCTION knn._can_select(role oid, source oid, names text[]) RETURNS boolean STABLE
RETURN EXISTS (
    SELECT FROM pg_class c WHERE c.oid = source AND has_schema_privilege(role, relnamespace, 'USAGE')
      AND (has_table_privilege(role, source, 'SELECT') OR cardinality(names) = (
          SELECT count(*) FROM pg_attribute WHERE attrelid = source AND attname = ANY (names)
            AND has_column_privilege(role, source, attnum, 'SELECT'))));

-- The grants on a table and on its columns.
CREATE OR REPLACE FUNCTION knn._list_grants(relation oid, table_acl aclitem[])
RETURNS TABLE (grantor oid, grantee oid, privilege_type text, is_grantable boolean) LANGUAGE sql STABLE AS $$
    SELECT entry.* FROM (
        SELECT unnest(table_acl)
        UNION ALL SELECT unnest(attacl) FROM pg_catalog.pg_attribute WHERE attrelid = relation
    ) acl (item), aclexplode(ARRAY[item]) entry
$$;

-- The grants on a store's tables through which a role could learn more than it can SELECT from the columns `names` of
-- `source`. A trigger on the store runs as the store's owner, and so reads whatever that role can. REFERENCES tests for
-- keys, which the store's own row-level security does not prevent.
CREATE OR REPLACE FUNCTION knn._find_leaking_grants(id text, source oid, names text[])
RETURNS TABLE (relation regclass, grantee text, privilege text)
LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    WITH granted AS MATERIALIZED (
        SELECT DISTINCT c.oid, relowner, entry.grantee, entry.privilege_type
        FROM pg_class c, knn._list_grants(c.oid, relacl) entry
        WHERE relname BETWEEN (id || '_')::name AND (id || '_~')::name AND relnamespace = 'knn_store'::regnamespace
          AND relkind = 'r' AND entry.grantee <> relowner)
    SELECT g.oid::regclass, knn._format_grantee(g.grantee), g.privilege_type FROM granted g
    WHERE NOT knn._can_select(g.grantee, source, names)
       OR g.privilege_type = 'TRIGGER' AND NOT pg_has_role(g.grantee, g.relowner, 'USAGE')
       OR g.privilege_type = 'REFERENCES' AND knn._has_row_security(source)
          AND NOT EXISTS (SELECT FROM pg_roles r WHERE r.oid = g.grantee AND (rolsuper OR rolbypassrls));
END $$;

-- Records the roles for knn.status. They may have read the secret, so that changes too.
CREATE OR REPLACE FUNCTION knn._revoke_leaking_grants(id text, source oid, names text[]) RETURNS void
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statements text;
    roles text[];
BEGIN
    SELECT string_agg(format('REVOKE %s ON %s FROM %s CASCADE', privilege, relation, grantee), '; '), array_agg(grantee)
    INTO statements, roles FROM knn._find_leaking_grants(id, source, names);
    IF statements IS NOT NULL THEN
        EXECUTE statements;
        -- What remains was granted by another role, and goes only with that role's grant option.
        EXECUTE coalesce((
            SELECT string_agg(format('REVOKE GRANT OPTION FOR %s ON %s FROM %s CASCADE',
                leak.privilege, leak.relation, knn._format_grantee(entry.grantee)), '; ')
            FROM knn._find_leaking_grants(id, source, names) leak JOIN pg_class c ON c.oid = leak.relation,
                 knn._list_grants(c.oid, relacl) entry
            WHERE entry.is_grantable AND entry.grantor = relowner AND entry.privilege_type = leak.privilege), '');
        EXECUTE format('
            UPDATE knn_store.%s_state SET secret = gen_random_uuid(),
                revoked_roles = ARRAY(SELECT DISTINCT unnest(revoked_roles || $1) ORDER BY 1)
            WHERE one', id) USING roles;
    END IF;
END $$;

-- Opens the access views and the search to all roles. The table's owner needs the trigger function to add a partition.
CREATE OR REPLACE FUNCTION knn._apply_store_privileges(id text, recipe jsonb, new_owner oid) RETURNS void
LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    -- While even its owner had no right to the sequence, no lost write could be noted.
    IF NOT has_table_privilege(knn._store_owner(id), knn._part(id, 'lost'), 'UPDATE') THEN
        EXECUTE format('GRANT ALL ON knn_store.%s_lost TO %s', id, knn._store_owner(id)::regrole);
        PERFORM setval(knn._part(id, 'lost'), pg_current_xact_id()::text::bigint);
    END IF;
    PERFORM knn._apply_privileges(kind, name, owner, acl, new_owner, CASE
        WHEN short IN ('gate', 'home', 'merges', 'visible') THEN 'SELECT'
        WHEN short IN ('search', 'plan', 'walk', 'walk_visible', 'labels', 'spelled', 'votes', 'scores', 'changes',
                       'scan_classes', 'update_classes', 'list_classes', 'record')
        THEN 'EXECUTE' END)
    FROM knn._objects(id) WHERE owner IN (new_owner, knn._store_owner(id), quote_ident(current_user)::regrole);
    -- Once a model's table is renamed or dropped, there are no privileges to compare the store's grants with.
    PERFORM knn._revoke_leaking_grants(id, source, knn._names(recipe)) FROM knn._source(recipe) source
    WHERE source IS NOT NULL OR NOT EXISTS (SELECT FROM knn._recipes r WHERE r.id = _apply_store_privileges.id);
END $$;

-- A role that can write a recipe, or add a trigger beside it, can run its own SQL in other roles' searches.
CREATE OR REPLACE FUNCTION knn._revoke_catalog_writes() RETURNS void
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT c.oid::regclass AS relation, knn._format_grantee(grantee) AS grantee,
               string_agg(DISTINCT privilege_type, ', ') AS privileges
        FROM pg_class c, unnest(relacl) item, aclexplode(ARRAY[item])
        WHERE c.oid IN ('knn._recipes'::regclass, 'knn._orders'::regclass) AND grantee <> relowner
          AND (privilege_type = 'TRIGGER'
               OR relkind = 'r' AND privilege_type IN ('INSERT', 'UPDATE', 'DELETE', 'TRUNCATE'))
        GROUP BY 1, 2
    LOOP
        EXECUTE format('REVOKE %s ON %s FROM %s CASCADE', granted.privileges, granted.relation, granted.grantee);
        RAISE NOTICE 'Revoked % on % from %, which could otherwise run code in other roles'' searches',
            granted.privileges, granted.relation, granted.grantee;
    END LOOP;
END $$;

-- Unless `repairing`, a schema whose grants someone has set stays as it is.
CREATE OR REPLACE FUNCTION knn._open_schemas(repairing boolean) RETURNS void
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    installer oid := (SELECT nspowner FROM pg_namespace WHERE nspname = 'knn');
    statement text;
BEGIN
    PERFORM knn._revoke_catalog_writes();
    PERFORM knn._apply_privileges(kind, name, owner, acl, installer, CASE
        WHEN short = '_orders' THEN 'INSERT' WHEN kind IN ('TABLE', 'VIEW') THEN 'SELECT' ELSE 'EXECUTE' END)
    FROM knn._objects_in('knn'::regnamespace, '');
    FOR statement IN
        SELECT format('GRANT USAGE ON SCHEMA %I TO PUBLIC', nspname) FROM pg_namespace
        WHERE nspname IN ('knn', 'knn_store') AND NOT has_schema_privilege('public', oid, 'USAGE')
          AND (repairing OR nspacl IS NULL)
        UNION ALL
        SELECT format('ALTER TYPE %s OWNER TO %s', t.oid::regtype, installer::regrole)
        FROM pg_type t LEFT JOIN pg_class c ON c.oid = typrelid
        WHERE typnamespace = 'knn'::regnamespace AND (typtype = 'd' OR relkind = 'c') AND typowner <> installer
        UNION ALL
        SELECT format('GRANT USAGE ON TYPE %s TO PUBLIC', oid::regtype) FROM pg_type
        WHERE typnamespace = 'knn'::regnamespace AND typacl IS NOT NULL
          AND NOT has_type_privilege('public', oid, 'USAGE')
        UNION ALL
        SELECT DISTINCT format('GRANT CREATE ON SCHEMA knn_store TO %s', owner::regrole)
        FROM knn._recipes, knn._store_owner(id) owner
        WHERE NOT has_schema_privilege(owner, 'knn_store', 'CREATE') AND knn._has_trigger(knn._source(recipe), id)
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- Only row-level security stops pg_read_all_data. It is not always on, since it would make pg_dump fail for that role.
CREATE OR REPLACE FUNCTION knn._is_exposed(id text, source oid) RETURNS boolean STABLE
RETURN CASE WHEN EXISTS (SELECT FROM pg_class WHERE oid = knn._part(id, 'log') AND NOT relrowsecurity)
            THEN knn._has_row_security(source) ELSE false END;

CREATE OR REPLACE FUNCTION knn._secure(id text, secure boolean) RETURNS boolean
LANGUAGE plpgsql VOLATILE SET lock_timeout = '25ms' AS $$
DECLARE
    statements text := (
        SELECT string_agg(format('ALTER TABLE %s %s ROW LEVEL SECURITY', name,
            CASE WHEN secure THEN 'ENABLE' ELSE 'DISABLE' END), '; ' ORDER BY short <> 'fit', short <> 'state', short)
        FROM knn._objects(id) WHERE kind = 'TABLE' AND short <> 'bell' AND secured <> secure);
BEGIN
    IF statements IS NOT NULL THEN
        EXECUTE statements;
        EXECUTE format('UPDATE knn_store.%s_state SET secret = gen_random_uuid(), policy_secret = $1 WHERE one', id)
        USING CASE WHEN secure THEN gen_random_uuid() END;
    END IF;
    RETURN statements IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION knn._reads_every_row(role oid, source oid) RETURNS boolean STABLE
RETURN (SELECT pg_has_role(role, relowner, 'USAGE')
               AND (rolsuper OR rolbypassrls OR NOT (relrowsecurity AND relforcerowsecurity))
        FROM pg_class c, pg_roles r WHERE c.oid = source AND r.oid = role);

-- Whose a store should be: the table's owner's, unless policies bind even that role. NULL if the caller cannot provide.
CREATE OR REPLACE FUNCTION knn._rightful_owner(source oid, present oid) RETURNS oid STABLE
RETURN (SELECT role FROM unnest(ARRAY[knn._owner(source), present, quote_ident(current_user)::regrole::oid])
            WITH ORDINALITY r (role, nth)
        WHERE knn._reads_every_row(role, source) AND pg_has_role(role, 'USAGE') ORDER BY nth LIMIT 1);
