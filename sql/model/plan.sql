-- Under a filter or a policy: whether to ask the index, and for how many rows, or to read the rows that match.

CREATE OR REPLACE FUNCTION knn._template_plan() RETURNS text IMMUTABLE RETURN $template$
-- Takes what a search of the whole `population` would do. `depth` is as many rows as the graph can be asked for.
CREATE OR REPLACE FUNCTION {m}_plan(
    condition text, in_group text, allowed integer, under_policy boolean, population float8, depth float8,
    INOUT wanted float8, INOUT budget float8,
    OUT sparsity float8,    -- How many rows the index holds for each that a policy shows.
    OUT expected float8,    -- How many candidates the planner's estimate of the condition asks for.
    OUT few boolean)        -- So few rows should match that ranking them all is quicker than planning a scan.
LANGUAGE plpgsql STABLE AS $body$
#variable_conflict use_variable
DECLARE
    total constant float8 := population;
    share constant float8 := 1000 / greatest(total, 1000);
    -- Among embeddings a wrong guess would cost a second walk, or a third, so that share of the table is counted.
    samples boolean := {dear_walks};
    -- For fewer matches than this, such a walk has to ask for so many more rows that it looks up thousands.
    sparse float8 := total * CASE WHEN {long_vectors} THEN 0.33 WHEN {dear_walks} THEN 0.21 ELSE 0 END;
    fewest float8;          -- Under a policy, it takes this many rows to be worth a walk.
    seen float8 := 1;       -- How many rows a policy really shows, for each that the planner expects.
    matches float8 := allowed;
    guessed boolean;
    plan record;
BEGIN
    budget := least(budget, allowed / 2);
    IF (under_policy OR in_group IS NOT NULL) AND wanted < budget THEN
        plan := knn._estimate($sql$SELECT FROM {source} _s WHERE $sql$ || coalesce(in_group, 'true'));
        seen := plan.matches;
        IF in_group IS NULL THEN
            -- The planner seldom knows whose policy it is. So count, as far as reading the rows would be quicker.
            fewest := CASE WHEN depth > 0 THEN least(sparse, total / 12) ELSE sparse END;
            IF NOT plan.reads_all THEN
                seen := ceil(greatest(fewest, 4 * sqrt(wanted * total) / (1 + 3 * {scan_cost})));
                seen := (SELECT CASE WHEN count(*) < seen THEN count(*) ELSE greatest(plan.matches, total / 2) END
                         FROM (SELECT FROM {source} _s LIMIT seen) _s);
            ELSIF samples AND (seen < sparse OR depth = 0) THEN
                seen := knn._sampled($sql$ {source} _s$sql$, 'true', share);
            END IF;
            budget := CASE WHEN seen < fewest THEN 0 ELSE budget END;
            sparsity := greatest(1, total / (seen + 1));
            depth := depth / sparsity;
        ELSE
            depth := 0.75 * depth * seen / (total + 1);  -- The walk asks for some to spare.
            sparse := sparse * seen / (total + 1);
            samples := samples AND seen > total / 4;
        END IF;
        population := plan.matches;
        seen := (seen + 1) / (plan.matches + 1);
        budget := least(budget, seen * knn._worth(plan.cost, plan.matches, plan.reads_all, {scan_cost}))
            / coalesce(sparsity, 1);
        few := seen * plan.matches < 300 AND plan.cost < 3000;
    END IF;
    IF allowed IS NOT NULL THEN
        wanted := wanted * greatest(1, 1.5 * population / (allowed + 1));
    END IF;

    IF condition IS NOT NULL AND wanted < budget THEN
        condition := concat_ws(' AND ', condition, in_group);
        plan := knn._estimate($sql$SELECT FROM {source} _s WHERE $sql$ || condition);
        guessed := plan.reads_all;
        expected := knn._enough(wanted, population / (plan.matches + 1));
        IF samples AND (plan.reads_all OR plan.cost > 5000) AND expected > depth THEN
            plan.matches := knn._sampled($sql$ {source} _s$sql$, condition, share) / seen;
            guessed := false;
            expected := knn._enough(wanted, population / (plan.matches + 1));
        END IF;
        IF expected BETWEEN depth AND 2 * depth THEN  -- All that the graph can give may well be enough.
            expected := depth;
        END IF;
        few := seen * plan.matches < 300 AND plan.cost < 3000;  -- Beside a long scan, planning costs nothing.
        budget := least(budget,
            seen * knn._worth(plan.cost, plan.matches, plan.reads_all, {scan_cost}) / coalesce(sparsity, 1));
        IF in_group IS NULL OR plan.cost < 5000 + 2 * population THEN  -- Else far more is read than the group.
            matches := least(matches, seen * plan.matches);
        END IF;
    END IF;
    IF matches < sparse THEN  -- The graph is worth asking on fewer rows than the cells are.
        budget := least(budget, depth, matches * {sifted_dims} / 8000);
    END IF;
    -- Of patterns and JSON the planner only guesses. Beside a long scan, a first look costs little too.
    wanted := CASE WHEN guessed AND budget > 100 * wanted AND expected > depth
        THEN least(expected, 4 * wanted) ELSE coalesce(expected, wanted) END;
END $body$;
$template$;
