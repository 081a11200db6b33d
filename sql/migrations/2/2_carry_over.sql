-- From format 1, second step: a new store for each model, with its fit. Its index starts empty, since the old one may
-- be incomplete or stale. Searches read the table until upkeep has filled it, which also takes in the pending writes.
IF _format IS NULL AND to_regclass('knn._headers') IS NOT NULL THEN
    DECLARE
        old record;
        header record;
        stated jsonb;
        recipe jsonb;
        fit jsonb;
        source oid;
        owner oid;
        store text;
        layout jsonb;
        attached text[];
    BEGIN
        PERFORM set_config('search_path', 'pg_catalog, pg_temp', true);
        -- Users' views may call the old functions. They now pass their arguments on, unless the caller's snapshot is
        -- too old to see the new stores.
        FOR old IN
            SELECT oid, proname, proretset, prosrc, (
                SELECT string_agg(format(
                    CASE name WHEN 'among' THEN 'coalesce($%s, ''[0:0]={NULL}'')' ELSE '$%s' END, nth), ', ')
                FROM unnest(proargnames[:pronargs]) WITH ORDINALITY a (name, nth)) AS arguments
            FROM pg_proc WHERE pronamespace = 'knn'::regnamespace AND proname LIKE '\_%\_1' AND prosqlbody IS NULL
        LOOP
            EXECUTE format('CREATE OR REPLACE FUNCTION knn.%I(%s) RETURNS %s LANGUAGE plpgsql STABLE %s AS %L',
                old.proname, pg_get_function_arguments(old.oid), pg_get_function_result(old.oid),
                CASE WHEN old.proretset THEN 'ROWS 10' END,
                regexp_replace(replace(old.prosrc, 'knn.probabilities', 'knn._probabilities_1'), 'BEGIN', format(
                    E'BEGIN\n    IF EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = ''knn._recipes''::regclass)'
                    || E' THEN\n        %s\n    END IF;', format(
                        CASE WHEN old.proretset THEN 'RETURN QUERY SELECT * FROM knn.%I(%s); RETURN;'
                             ELSE 'RETURN knn.%I(%s);' END, trim(old.proname, '_1'), old.arguments))));
        END LOOP;

        -- Whether a table is the author's own and has these columns, and reading it runs no code.
        CREATE FUNCTION knn._is_plain(relation oid, author oid, columns text[], types regtype[])
        RETURNS boolean COST 111
        RETURN cardinality(columns) = (
            SELECT count(*) FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
            JOIN unnest(columns, types) wanted (name, type) ON attname = name AND atttypid = type
            WHERE c.oid = relation AND relkind = 'r' AND relowner = author AND attgenerated = ''
              AND NOT relforcerowsecurity AND NOT relispartition AND relchecks = 0)
            AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND num_nonnulls(indexprs, indpred) > 0)
            AND NOT EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = relation);

        -- Any role could write a header, so nothing is run, read or dropped on the word of one alone.
        FOR header IN
            SELECT oid, proname::text AS name, proowner AS author, prosrc FROM pg_proc
            WHERE pronamespace = 'knn_store'::regnamespace AND starts_with(prosrc, E'\n-- model {') ORDER BY oid
        LOOP
            BEGIN
                stated := substr(split_part(header.prosrc, E'\n', 2), 10);
                recipe := (stated -> 'recipe') || '{"where": null, "where_columns": [], "before": [], "adjust": false}'
                    || '{"chosen": [], "scoring": null, "left_out": {}, "location": false, "index": true}'
                    || '{"automatic": [], "pinned": false}';
                source := knn._source(recipe);
            EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
                CONTINUE;
            END;
            CONTINUE WHEN (stated ->> 'id' ~ '^m[0-9a-f]{12}$' AND recipe ->> 'name' = header.name
                           AND knn._owner(knn._part(stated ->> 'id', 'fit')) = header.author) IS NOT TRUE
                OR EXISTS (SELECT FROM knn._recipes r WHERE r.name = header.name);
            -- Its table is the one that has its author's trigger, perhaps under a new name.
            source := (
                SELECT tgrelid FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid JOIN pg_class c ON c.oid = tgrelid
                WHERE pronamespace = 'knn_store'::regnamespace AND proname = (stated ->> 'id') || '_knn'
                  AND proowner = header.author AND tgparentid = 0 AND relnamespace <> pronamespace
                  AND relpersistence <> 't' ORDER BY tgrelid = source DESC, tgrelid LIMIT 1);
            -- With its table gone, a model counts only if its author could have had one.
            CONTINUE WHEN source IS NULL AND NOT EXISTS (
                SELECT FROM pg_namespace
                WHERE nspname !~ '^(pg_|knn_store$)' AND has_schema_privilege(header.author, oid, 'CREATE'));
            FOREACH owner IN ARRAY ARRAY[header.author, knn._owner(source)] LOOP
                IF NOT pg_has_role(owner, 'USAGE') THEN
                    RAISE EXCEPTION 'Model "%" belongs to role %', header.name, owner::regrole USING ERRCODE = '42501',
                        HINT = 'Run this as a role that is a member of every model''s owner, or as a superuser.';
                END IF;
            END LOOP;
            owner := coalesce(knn._rightful_owner(source, header.author), header.author);

            BEGIN
                -- No refresh, and no change to what is checked here, may come in between.
                EXECUTE format('LOCK ONLY knn_store.%s_fit IN SHARE ROW EXCLUSIVE MODE', stated ->> 'id');
                PERFORM knn._fail('22023', 'its store is not as knn-pg made it', '')
                WHERE NOT knn._is_plain(knn._part(stated ->> 'id', 'fit'), header.author,
                    '{at, space, details, class_weights, sketcher, graph, basis}',
                    '{timestamptz, knn._space_1, jsonb, jsonb, knn._sketcher_1, jsonb}'::regtype[] || (
                        SELECT b.typarray::regtype FROM pg_type d JOIN pg_type b ON b.oid = d.typbasetype
                        WHERE d.oid = 'knn._vector'::regtype));
                EXECUTE format('
                    SELECT at, CASE WHEN (space).names IS NOT NULL THEN details -> ''space'' END AS scaling,
                           class_weights, graph, basis::text, (sketcher).*
                    FROM ONLY knn_store.%s_fit', stated ->> 'id') INTO old;
                fit := jsonb_build_object(
                    'scaling', old.scaling, 'basis', old.basis, 'class_weights', old.class_weights,
                    'sketching', CASE WHEN old.origin IS NOT NULL THEN jsonb_strip_nulls(jsonb_build_object(
                        'vocabulary', old.vocabulary, 'known', old.known, 'spare', old.spare, 'origin', old.origin,
                        'graph', old.graph,
                        'lossless', 1 >= ALL (old.spare) AND 31 > ALL (old.known) AND 0 < ALL (old.known),
                        'half', EXISTS (
                            SELECT FROM pg_attribute WHERE attname = 'sketch' AND atttypid::regtype::text ~ 'halfvec$'
                              AND attrelid = knn._part(stated ->> 'id', 'rows_' || left(stated ->> 'fit_id', 8)))))
                        END);
                EXECUTE format('GRANT CREATE ON SCHEMA knn_store TO %s', owner::regrole);
                store := knn._new_store(recipe, owner);
                layout := knn._set_fit(store, recipe, 'a', jsonb_populate_record(NULL::knn._fit, fit));
                EXECUTE format('UPDATE knn_store.%s_fit SET at = coalesce($1, at) WHERE one', store) USING old.at;
                PERFORM knn._publish(store, recipe, layout, NULL);
                IF knn._advice_to_subscribers(store) IS NOT NULL THEN
                    RAISE WARNING '%', knn._advice_to_subscribers(store);
                END IF;
                -- The old search names a type that was renamed. Its text is stored again, and not run.
                IF header.oid = to_regprocedure(format('knn_store.%I(jsonb, real[], text[], integer, integer, float8,
                    jsonb, text[], text[], text, text, uuid)', header.name))::oid THEN
                    EXECUTE format('
                        CREATE OR REPLACE FUNCTION knn_store.%I(
                            query jsonb = NULL, embedding real[] = NULL, likes text[] = NULL, k integer = NULL,
                            skip integer = 0, radius float8 = NULL, filter jsonb = NULL, among text[] = NULL,
                            exclude text[] = NULL, task text = NULL, target_name text = NULL, fit_id uuid = NULL)
                        RETURNS TABLE (
                            rank integer, key text, distance float8, target text, vote float8, number numeric)
                        LANGUAGE plpgsql STABLE SET extra_float_digits = 1 SET jit = off AS %L',
                        header.name, replace(header.prosrc, 'space knn._space;', 'space knn._space_1;'));
                END IF;
                IF source IS NOT NULL THEN
                    attached := attached || ARRAY[[store, source::text, stated ->> 'id', header.author::text]];
                END IF;
            EXCEPTION
            WHEN data_exception OR syntax_error_or_access_rule_violation OR integrity_constraint_violation THEN
                IF source IS NOT NULL THEN
                    RAISE EXCEPTION 'Model "%" of role % cannot be upgraded: %',
                        header.name, header.author::regrole, SQLERRM
                    USING HINT = 'Refresh or drop it with knn-pg 0.1, and try again.';
                END IF;
                RAISE WARNING 'Model "%" has no table and cannot be upgraded, so it is left out', header.name;
            END;
        END LOOP;

        -- Last, since writers are locked out from here on.
        FOR old IN
            SELECT attached[i][1] AS store, attached[i][2]::oid AS source, attached[i][3] AS id,
                   attached[i][4]::oid AS author FROM generate_subscripts(attached, 1) i
        LOOP
            PERFORM knn._attach(old.store, old.source, 0);
            CONTINUE WHEN knn._owner(knn._part(old.id, 'state')) IS DISTINCT FROM old.author;
            EXECUTE format('LOCK ONLY knn_store.%s_state IN SHARE ROW EXCLUSIVE MODE', old.id);
            CONTINUE WHEN NOT knn._is_plain(knn._part(old.id, 'state'), old.author, '{marks}', '{knn._marks}');
            -- The numbers that its columns had, by which a rename is noticed and followed.
            EXECUTE format($sql$
                UPDATE knn_store.%s_state
                SET home = (SELECT min(oid) FROM pg_trigger WHERE tgrelid = $1 AND tgname = ANY ($2)),
                    places = old.places
                FROM (SELECT jsonb_object_agg(regexp_replace(mark, '^\d+ \d+ ', ''), split_part(mark, ' ', 1)::integer)
                      FROM ONLY knn_store.%s_state s
                      JOIN pg_trigger t ON t.oid = (s.marks).home AND tgrelid = $1 AND tgname = $3,
                           unnest((s.marks).columns) mark) old (places)
                WHERE old.places IS NOT NULL$sql$, old.store, old.id)
            USING old.source, knn._triggers(old.store), old.id || '_knn';
        END LOOP;
    END;
END IF;
