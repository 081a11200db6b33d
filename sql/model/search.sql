-- A model's one entry point: encode the query, gather candidates until the answer is certain, rank, weigh the votes.

CREATE OR REPLACE FUNCTION knn._template_search() RETURNS text IMMUTABLE RETURN $template$
-- It runs as the caller, so Postgres applies their grants and policies.
CREATE OR REPLACE FUNCTION {m}_search(request knn._request) RETURNS SETOF knn._neighbor
LANGUAGE plpgsql STABLE ROWS 10 SET extra_float_digits = 1
{by_index} AS $body$
#variable_conflict use_variable
DECLARE
    gate record;
    q knn._point;
    query jsonb := request.query;
    k integer := CASE WHEN request.radius IS NULL THEN coalesce(request.k, {k}) ELSE request.k END;
    radius float8 := 'Infinity';
    voting boolean := request.task IS NOT NULL;
    own {key_type};
    allowed {key_type}[];
    excluded {key_type}[];
    candidates {key_type}[];
    matching {stored_type}[];   -- If known, the walk looks among these alone.
    labels text[];          -- Of the query's group.
    condition text;
    in_group text;
    setting text;
    nth integer;
    most integer;           -- How many to rank. NULL: all within the radius.
    row_limit integer;      -- As `most`, plus the rows that reveal or share a tie in a vote.
    tie_distance real;      -- Set once the row after the k-th voter ties with it. Those rows are then ranked by hash.
    is_new_tie boolean;
    found_count integer;
    wanted float8;          -- How many candidates that should take,
    budget float8;          -- and from how many on it is quicker to read the table.
    sparsity float8;        -- These three are as the plan has them.
    expected float8;
    few boolean;
    proposed record;
    reach float8;
    scanning boolean;
    sifting float8;         -- How many candidates such a walk would start with. NULL if there is to be none.
    hasty boolean;          -- A scan leaves missing values to the ranking.
    narrowed integer;       -- How many rows a scan kept. 0 if it failed, and NULL if there are none.
    keys text[];
    distances float8[];
    targets text[];
    bare knn._point;
BEGIN
    SELECT g.version, g.recipe_id, g.space, g.ticket, g.pending, g.row_count, g.class_weights, g.depth, g.key_index,
           g.open_to_policies, CASE WHEN voting THEN g.effects END AS effects
    INTO gate FROM {m}_gate g;
    IF NOT FOUND OR gate.version <> request.version OR gate.recipe_id IS DISTINCT FROM {recipe_id} THEN
        PERFORM knn._changed({name});
    END IF;
    most := k;
    -- Each transaction sets up every expression that it reaches, so the plainest question passes these in one step.
    IF k NOT BETWEEN 1 AND 10000 OR request.skip <> 0 OR gate.space IS NULL OR num_nonnulls(
        request.radius, request.keys, request.among, request.exclude, request.at_most, request.unlike) > 0 THEN
        IF k < 1 OR request.skip < 0 OR request.radius < 0 OR request.radius = 'NaN' OR gate.space IS NULL
           OR k::bigint + coalesce(request.skip, 0) > 10000 AND request.inner_search IS NOT TRUE THEN
            PERFORM knn._refuse({name}, k, request.skip, request.radius);
        ELSIF request.at_most <> 'null' OR request.unlike IS NOT NULL THEN
            request.k := k;
            RETURN QUERY SELECT * FROM knn._select('{id}', request);
            RETURN;
        ELSIF cardinality(request.keys) > 1 THEN
            request.k := k;
            RETURN QUERY SELECT * FROM knn._similar_to_many('{id}', request);
            RETURN;
        END IF;
        most := k + coalesce(request.skip, 0);
        IF request.radius < '3e38' THEN
            radius := greatest(request.radius, 1.4e-45)::real;
        END IF;
        IF request.among IS NOT NULL OR request.exclude IS NOT NULL THEN
            allowed := CASE WHEN {composite} THEN {m}_spelled(request.among)::{key_type}[]
                            ELSE knn._typed(request.among, allowed, 'A key', {key_name}) END;
            excluded := CASE WHEN {composite} THEN {m}_spelled(request.exclude)::{key_type}[]
                             ELSE knn._typed(request.exclude, excluded, 'A key', {key_name}) END;
        END IF;
        IF request.keys IS NOT NULL THEN
            own := (CASE WHEN {composite} THEN {m}_spelled(request.keys)::{key_type}[]
                         ELSE knn._typed(request.keys, allowed, 'A key', {key_name}) END)[1];
            -- A row outside the model can be asked about too, unless one inside has its key.
            SELECT jsonb_agg(given.*) INTO query FROM (
                SELECT {query_columns}
                FROM {source} _s WHERE {is:own}
                  AND ({member} OR NOT EXISTS (SELECT FROM {source} _s WHERE {is:own} AND {member}))
                LIMIT 2) given;
            IF jsonb_array_length(query) IS DISTINCT FROM 1 THEN
                PERFORM knn._refuse_key({source_name}, {key_name}, request.keys[1], query IS NOT NULL);
            END IF;
            query := query -> 0;
        END IF;
    END IF;
    q := knn._point_of(gate.space, query, request.embedding, request.keys[1]);
    IF request.any_group THEN
        q.moment := q.moment + 'Infinity';
        q.exact_moment := q.exact_moment + 'Infinity';
    ELSIF {grouped} THEN
        labels := {m}_labels(query);
    END IF;
    row_limit := most;
    IF voting THEN
        nth := knn._target({name}, {task}, {target_names}, request.task, request.target);
        -- Candidates are complete up to the last row's distance, so a tie shows without asking the index for more.
        row_limit := most + 1;
        most := most + {beyond};
    END IF;

    wanted := coalesce(most + least(coalesce(cardinality(excluded), 0), 100) + num_nonnulls(own), 1000);
    budget := CASE
        WHEN knn._writing_unseen('{id}') THEN 0
        WHEN gate.open_to_policies THEN CASE WHEN request.any_group THEN 0 ELSE 'Infinity'::float8 END
        WHEN cardinality(gate.pending) <= 50000 AND array_position(gate.pending, NULL) IS NULL
        THEN greatest(gate.row_count / 8, 4000) ELSE 0 END;
    IF {timed} AND {dear_walks} THEN
        request.bounded := nullif(q.moment < 'Infinity', false);
    END IF;
    IF request.filter IS NOT NULL OR allowed IS NOT NULL OR gate.open_to_policies OR request.bounded THEN
        gate.depth := CASE WHEN request.radius IS NULL THEN coalesce(gate.depth, 0) ELSE 0 END;
        IF gate.open_to_policies THEN
            gate.row_count := knn._tuples({source_name}::regclass);
            budget := least(budget, greatest(gate.row_count / 8, 4000));
        END IF;
        -- Within a group a policy seldom hides much, so that alone needs no plan.
        IF request.filter IS NOT NULL OR allowed IS NOT NULL OR labels IS NULL OR request.bounded THEN
            condition := nullif(concat_ws(' AND ',
                CASE WHEN request.filter IS NOT NULL THEN knn._predicate({source_name}, request.filter) END,
                CASE WHEN request.bounded THEN knn._sql_until((gate.space).before, q.moment, q.exact_moment) END),
                '');
            IF labels IS NOT NULL THEN
                in_group := knn._predicate({source_name}, knn._same({same}, query));
            END IF;
            sifting := CASE WHEN {long_vectors} AND wanted <= budget THEN wanted END;
            proposed := {m}_plan(condition, in_group, cardinality(allowed), gate.open_to_policies, gate.row_count,
                gate.depth, wanted, budget);
            wanted := proposed.wanted;
            budget := proposed.budget;
            sparsity := proposed.sparsity;
            expected := proposed.expected;
            few := proposed.few;
        END IF;
    END IF;

    LOOP
        scanning := wanted > budget;
        -- Most rows come before most queries, so where walks are cheap that is planned for only if need be.
        IF {timed} THEN
            IF q.moment < 'Infinity' AND request.bounded IS NULL
               AND (scanning OR wanted > greatest(1000, 10 * most)) THEN
                request.bounded := true;
                RETURN QUERY SELECT * FROM {m}_search(request);
                RETURN;
            END IF;
        END IF;
        -- Long vectors are dear to read, so the sketches of the rows that match choose among those first.
        IF {long_vectors} THEN
            IF scanning AND sifting IS NOT NULL AND few IS NOT TRUE AND coalesce(cardinality(allowed) >= 300, true) THEN
                matching := knn._matching(concat_ws(' AND ',
                    $sql$SELECT {stored_key} FROM {source} _s WHERE {keyed} AND {member}$sql$, condition, in_group,
                    CASE WHEN allowed IS NOT NULL THEN $sql$ {listed:$1}$sql$ END), allowed, matching);
                wanted := sifting;
                budget := greatest(wanted, cardinality(matching) / 4);
                scanning := false;
                sifting := NULL;
            END IF;
        END IF;
        IF scanning THEN
            NULL;
        ELSIF gate.open_to_policies THEN
            setting := current_setting('knn.question', true);
            bare := q;  -- As text, the shapes would take longer than the walk.
            SELECT NULL, NULL, NULL, NULL INTO bare.knots, bare.levels, bare.slopes, bare.slots;
            PERFORM set_config('knn.question',
                ROW(bare, labels, wanted::integer, radius, gate.depth, sparsity, matching)::text, true);
            SELECT v.keys, v.reach INTO candidates, reach FROM {m}_visible v;
            PERFORM set_config('knn.question', setting, true);
            scanning := candidates IS NULL;
        ELSE
            proposed := {m}_walk(q, gate.ticket,
                CASE WHEN NOT {grouped} THEN 0 WHEN labels IS NOT NULL THEN knn._root(labels) END,
                matching, wanted::integer, radius, request.radius IS NULL);
            scanning := proposed.keys IS NULL;
            candidates := proposed.keys || gate.pending;
            reach := proposed.reach;
        END IF;
        -- If the tied rows overflow the largest walk, ranking that part of them is wasted.
        IF scanning OR tie_distance IS NOT NULL AND reach < 0 AND wanted >= budget THEN
            scanning := true;
            candidates := allowed;
            hasty := coalesce(hasty, {sifted_dims} = 0 AND request.radius IS NULL);
            IF labels IS NOT NULL THEN  -- Written so that an index on the group's columns can serve.
                condition := concat_ws(' AND ', condition, knn._predicate({source_name}, knn._same({same}, query)));
            END IF;
        ELSIF allowed IS NOT NULL THEN
            candidates := ARRAY(SELECT unnest(candidates) INTERSECT SELECT unnest(allowed));
        END IF;

        IF condition IS NOT NULL OR candidates IS NULL
           OR {dear_walks} AND cardinality(candidates) > coalesce(2 * most, 0) + 8 THEN
            -- As one dear test, that of a row's values comes after the filter's.
            candidates := knn._narrow(
                $sql$ {key}$sql$, $sql$ {source} _s$sql$,
                $sql$ {each_of:$1}$sql$,
                $sql$ {picked:(SELECT $1)}$sql$,
                $sql$
                    SELECT {key}, {key_order}, {scanned}, {stored_key}
                    FROM (SELECT ($2).*) q, {source} _s{scanned_lookups}
                    WHERE {member} AND (($9 OR {usable}) AND {earlier}) IS TRUE
                      AND (NOT $3 OR {votes}) AND ($8 IS NULL OR {labels} = $8)
                $sql$,
                condition || $sql$ AND {member}$sql$,  -- A row outside the model may have the key of one inside.
                few, coalesce(candidates, '{}'), candidates IS NOT NULL, q, voting,
                row_limit + coalesce(cardinality(excluded), 0) + 1, radius, {sifted_dims}, {rough_share}, {rough_error},
                labels, hasty AND scanning, tie_distance);
            narrowed := CASE WHEN scanning THEN cardinality(candidates) END;
        END IF;
        IF excluded IS NOT NULL THEN
            candidates := ARRAY(SELECT unnest(candidates) EXCEPT SELECT unnest(excluded));
        END IF;
        candidates := array_remove(candidates, own);

        -- The one rule that ranks: the float64 distance between the table's values, rounded to float32, then the key.
        LOOP
            SELECT array_agg(best.key), array_agg(best.distance), array_agg(best.target) INTO keys, distances, targets
            FROM (
                SELECT _f.key, _f.distance, _f.target FROM {each_of:candidates} LATERAL (
                    SELECT {key_text}, knn._rounded({exact}),
                        {target_text}, {key_order}, CASE WHEN tie_distance IS NOT NULL THEN {stored_key} END
                    FROM {source} _s{exact_lookups}
                    WHERE {picked:candidates} AND {usable} AND {earlier}
                      AND (NOT voting OR {votes}) AND (NOT {grouped} OR labels IS NULL OR {labels} = labels)
                    OFFSET 0) _f (key, distance, target, sorted, stored)
                ORDER BY _f.distance, CASE WHEN _f.distance = tie_distance THEN knn._tie_hash(_f.stored) END, _f.sorted
                LIMIT row_limit
            ) best
            WHERE best.distance <= radius;
            distances := knn._unrounded(distances);
            is_new_tie := voting AND distances[k + 1] = distances[k];
            EXIT WHEN is_new_tie IS NOT TRUE;
            is_new_tie := tie_distance IS DISTINCT FROM knn._rounded(distances[k]) AND {kth_vote} > 0;
            EXIT WHEN NOT is_new_tie;
            tie_distance := knn._rounded(distances[k]);
            row_limit := k + knn._max_tied_voters();
            -- Rank again at once only if these candidates include all the tied rows.
            EXIT WHEN CASE WHEN scanning THEN narrowed IS NOT NULL ELSE distances[k] > reach END;
        END LOOP;

        IF scanning THEN
            CONTINUE WHEN is_new_tie AND narrowed IS NOT NULL;  -- The scan kept too few of the tied rows.
            EXIT WHEN NOT hasty OR distances[row_limit] IS NOT NULL OR narrowed IS NULL
                OR narrowed BETWEEN 1 AND row_limit;
            hasty := false;
            CONTINUE;
        END IF;
        EXIT WHEN coalesce(distances[most], radius) <= reach;
        -- With enough rows in hand, one search out to the last of them settles it.
        radius := greatest(coalesce(distances[most], radius), 1.4e-45::real);
        found_count := least(coalesce(cardinality(keys), 0), most);
        wanted := CASE WHEN distances[most] IS NOT NULL AND wanted < budget THEN budget
                       -- At the rate so far, more would be needed than are worth trying.
                       WHEN wanted * (most + 1) / (found_count + 1) > budget THEN budget + 1
                       WHEN keys IS NULL AND expected > 8 * wanted
                       THEN least(expected, greatest(budget / 10, 8 * wanted))
                       ELSE wanted * least(8, 2.0 * (most + 1) / (found_count + 1)) END;
    END LOOP;

    IF NOT {has_index} THEN  -- Looking further would take another scan.
        PERFORM knn._refuse_key({source_name}, {key_name}, _f.key, true) FROM unnest(keys) _f (key)
        GROUP BY _f.key HAVING count(*) > 1;
    -- An index that is gone or partitioned has no file. One that was loosened shows only after the next merge, so
    -- logged keys are checked too. Of long lists, looking the keys up is quicker than comparing each pair.
    ELSIF pg_relation_filenode(gate.key_index) IS NULL OR NOT gate.open_to_policies
          AND (cardinality(keys)::bigint * cardinality(gate.pending) > 1e5 OR keys && gate.pending::text[]) IS NOT FALSE
    THEN
        candidates := keys;
        PERFORM knn._refuse_key({source_name}, {key_name}, _f.key, true) FROM {each_of:candidates} LATERAL (
            SELECT min({key_text}) FROM {source} _s WHERE {picked:candidates} AND {member}
            GROUP BY {key_columns} HAVING count(*) > 1) _f (key);
    END IF;
    IF keys IS NULL THEN
        PERFORM knn._check_snapshot({source_name});
    ELSIF voting THEN
        RETURN QUERY SELECT * FROM {m}_votes(q, k, nth, keys, distances, targets, gate.class_weights, gate.effects);
    ELSE
        FOR i IN coalesce(request.skip, 0) + 1 .. cardinality(keys) LOOP
            RETURN NEXT (i, keys[i], distances[i], targets[i], NULL, NULL, NULL)::knn._neighbor;
        END LOOP;
    END IF;
END $body$;
$template$;
