-- The searches and predictions to call. Each hands a request to the model's own search function.
-- The default of `among` stands for every row, so that NULL can find nothing, as = ANY (NULL) does.

CREATE OR REPLACE FUNCTION knn._store_of(model text) RETURNS text
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$
DECLARE
    store text;
BEGIN
    SELECT id INTO store FROM knn._recipes WHERE name = model;
    IF NOT FOUND THEN
        -- A snapshot from before an upgrade sees no model at all.
        PERFORM knn._changed(model)
        WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = 'knn._recipes'::regclass);
        PERFORM knn._fail('55000', format('Model "%s" was restored without its data', name),
            format('Refresh it, as with SELECT knn.refresh(%L).', name)) FROM knn._model(model);
    ELSIF to_regclass('knn_store.' || store || '_gate') IS NULL THEN
        PERFORM knn._changed(model);
    END IF;
    RETURN store;
END $$;

-- One expression, which Postgres sets up far sooner than an assignment to each field.
CREATE OR REPLACE FUNCTION knn._request_for(
    query jsonb, embedding real[], k integer, filter jsonb, among text[], exclude text[], keys text[] DEFAULT NULL,
    skip integer DEFAULT NULL, radius float8 DEFAULT NULL, at_most jsonb DEFAULT NULL, unlike text[] DEFAULT NULL,
    task text DEFAULT NULL, target text DEFAULT NULL)
RETURNS knn._request IMMUTABLE
RETURN ROW(query, embedding, keys, k, skip, radius, filter, nullif(coalesce(among, '{}'), '[0:0]={NULL}'), exclude,
    at_most, unlike, NULL, NULL, NULL, task, target, NULL)::knn._request;

CREATE OR REPLACE FUNCTION knn.neighbors(
    model text, query jsonb DEFAULT NULL, k integer DEFAULT NULL, filter jsonb DEFAULT NULL,
    among knn.key[] DEFAULT '[0:0]={NULL}', exclude knn.key[] DEFAULT NULL,
    embedding vector DEFAULT NULL, radius float8 DEFAULT NULL, "offset" integer DEFAULT 0,
    at_most jsonb DEFAULT NULL, unlike knn.key[] DEFAULT NULL)
RETURNS TABLE (rank integer, key text, distance float8, target text) LANGUAGE plpgsql STABLE ROWS 10 AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT rank, key, distance, target FROM knn_store.%s_search($1)', knn._store_of(model))
    USING knn._request_for(
        query, embedding::real[], k, filter, among, exclude, NULL, "offset", radius, at_most, unlike);
END $$;
COMMENT ON FUNCTION knn.neighbors IS 'The rows nearest to a query, nearest first';

CREATE OR REPLACE FUNCTION knn.similar(
    model text, keys knn.key[], k integer DEFAULT NULL, filter jsonb DEFAULT NULL,
    among knn.key[] DEFAULT '[0:0]={NULL}', exclude knn.key[] DEFAULT NULL,
    radius float8 DEFAULT NULL, "offset" integer DEFAULT 0,
    at_most jsonb DEFAULT NULL, unlike knn.key[] DEFAULT NULL)
RETURNS TABLE (rank integer, key text, distance float8, target text) LANGUAGE plpgsql STABLE ROWS 10 AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT rank, key, distance, target FROM knn_store.%s_search($1)', knn._store_of(model))
    USING knn._request_for(
        NULL, NULL, k, filter, among, exclude, coalesce(keys, '{}'), "offset", radius, at_most, unlike);
END $$;

CREATE OR REPLACE FUNCTION knn.similar(
    model text, key text, k integer DEFAULT NULL, filter jsonb DEFAULT NULL,
    among knn.key[] DEFAULT '[0:0]={NULL}', exclude knn.key[] DEFAULT NULL,
    radius float8 DEFAULT NULL, "offset" integer DEFAULT 0,
    at_most jsonb DEFAULT NULL, unlike knn.key[] DEFAULT NULL)
RETURNS TABLE (rank integer, key text, distance float8, target text) LANGUAGE sql STABLE ROWS 10
AS 'SELECT * FROM knn.similar($1, ARRAY[$2::text]::knn.key[], $3, $4, $5, $6, $7, $8, $9, $10)';

CREATE OR REPLACE FUNCTION knn.similar(
    model text, key bigint, k integer DEFAULT NULL, filter jsonb DEFAULT NULL,
    among knn.key[] DEFAULT '[0:0]={NULL}', exclude knn.key[] DEFAULT NULL,
    radius float8 DEFAULT NULL, "offset" integer DEFAULT 0,
    at_most jsonb DEFAULT NULL, unlike knn.key[] DEFAULT NULL)
RETURNS TABLE (rank integer, key text, distance float8, target text) LANGUAGE sql STABLE ROWS 10
AS 'SELECT * FROM knn.similar($1, ARRAY[$2::text]::knn.key[], $3, $4, $5, $6, $7, $8, $9, $10)';

CREATE OR REPLACE FUNCTION knn.similar(
    model text, key uuid, k integer DEFAULT NULL, filter jsonb DEFAULT NULL,
    among knn.key[] DEFAULT '[0:0]={NULL}', exclude knn.key[] DEFAULT NULL,
    radius float8 DEFAULT NULL, "offset" integer DEFAULT 0,
    at_most jsonb DEFAULT NULL, unlike knn.key[] DEFAULT NULL)
RETURNS TABLE (rank integer, key text, distance float8, target text) LANGUAGE sql STABLE ROWS 10
AS 'SELECT * FROM knn.similar($1, ARRAY[$2::text]::knn.key[], $3, $4, $5, $6, $7, $8, $9, $10)';

FOR _function IN SELECT oid FROM pg_proc WHERE pronamespace = 'knn'::regnamespace AND proname = 'similar' LOOP
    EXECUTE format('COMMENT ON FUNCTION %s IS %L', _function::regprocedure,
        'The other rows, by their distance to the row with this key or to the nearest of those with these keys');
END LOOP;

-- Each label's total vote and the sum of its squared votes, the predicted label first.
CREATE OR REPLACE FUNCTION knn._tally_votes(model text, request knn._request)
RETURNS TABLE (label text, total float8, square_sum float8) LANGUAGE plpgsql STABLE ROWS 3 AS $$
BEGIN
    -- Totals that differ from the largest only by rounding count as equal to it, and the smallest label comes first.
    RETURN QUERY EXECUTE format(
        'SELECT target, votes, squares
         FROM (SELECT target, number, sum(vote ORDER BY rank) AS votes, sum(vote * vote) AS squares
             FROM knn_store.%s_search($1) GROUP BY target, number) tally
         ORDER BY CASE WHEN votes < max(votes) OVER () * (1 - 1e-11::float8) THEN votes END DESC,
             number, target COLLATE "C"', knn._store_of(model))
    USING request;
END $$;

CREATE OR REPLACE FUNCTION knn.probabilities(
    model text, query jsonb DEFAULT NULL, k integer DEFAULT NULL, filter jsonb DEFAULT NULL,
    among knn.key[] DEFAULT '[0:0]={NULL}', exclude knn.key[] DEFAULT NULL,
    embedding vector DEFAULT NULL, target text DEFAULT NULL)
RETURNS TABLE (label text, probability float8) LANGUAGE plpgsql STABLE ROWS 3 AS $$
DECLARE
    labels text[];
    totals float8[];
    total_vote float8;
    square_sum float8;
    entry record;
    classes jsonb;
BEGIN
    SELECT array_agg(t.label), array_agg(t.total), sum(t.total), sum(t.square_sum)
    INTO labels, totals, total_vote, square_sum
    FROM knn._tally_votes(model, knn._request_for(
        query, embedding::real[], k, filter, among, exclude, task => 'classification', target => target)) t;
    SELECT r.id, r.recipe INTO entry FROM knn._recipes r WHERE r.name = model AND r.recipe ? 'calibration';
    IF FOUND AND labels IS NOT NULL THEN
        EXECUTE format('SELECT knn_store.%I()', entry.id || '_list_classes') INTO classes;
        RETURN QUERY SELECT * FROM knn._calibrate(
            entry.recipe, target, classes, labels, totals, total_vote, square_sum);
    ELSE
        RETURN QUERY SELECT t.label, t.total / total_vote FROM unnest(labels, totals) t (label, total);
    END IF;
END $$;
COMMENT ON FUNCTION knn.probabilities IS 'Each label''s probability, largest first. Under auto, they are calibrated';

CREATE OR REPLACE FUNCTION knn.probability(
    model text, query jsonb, label anycompatible, k integer DEFAULT NULL, filter jsonb DEFAULT NULL,
    among knn.key[] DEFAULT '[0:0]={NULL}', exclude knn.key[] DEFAULT NULL,
    embedding vector DEFAULT NULL, target text DEFAULT NULL)
RETURNS float8 LANGUAGE plpgsql STABLE AS $$
DECLARE
    spelled text;
BEGIN
    SELECT knn._label(knn._to_jsonb(label), CASE spec ->> 'form' WHEN 'real' THEN 'number' WHEN 'caseless' THEN 'text'
        ELSE spec ->> 'form' END, spec ->> 'name')
    INTO spelled FROM knn._recipes r, jsonb_array_elements(r.recipe -> 'targets') spec
    WHERE r.name = model AND r.recipe ->> 'task' = 'classification'
      AND spec ->> 'name' = coalesce(target, spec ->> 'name') LIMIT 1;
    RETURN (SELECT sum(p.probability * (p.label = spelled)::integer)
            FROM knn.probabilities(model, query, k, filter, among, exclude, embedding, target) p);
END $$;
COMMENT ON FUNCTION knn.probability
IS 'One label''s probability: 0 if knn.probabilities does not list it, NULL if no row can vote';

CREATE OR REPLACE FUNCTION knn.classify(
    model text, query jsonb DEFAULT NULL, k integer DEFAULT NULL, filter jsonb DEFAULT NULL,
    among knn.key[] DEFAULT '[0:0]={NULL}', exclude knn.key[] DEFAULT NULL,
    embedding vector DEFAULT NULL, target text DEFAULT NULL)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- Calibration keeps the order of the labels.
    RETURN (SELECT label FROM knn._tally_votes(model, knn._request_for(
        query, embedding::real[], k, filter, among, exclude, task => 'classification', target => target)) LIMIT 1);
END $$;
COMMENT ON FUNCTION knn.classify IS 'The label that the nearest rows vote for; NULL if none can vote';

CREATE OR REPLACE FUNCTION knn.regress(
    model text, query jsonb DEFAULT NULL, k integer DEFAULT NULL, filter jsonb DEFAULT NULL,
    among knn.key[] DEFAULT '[0:0]={NULL}', exclude knn.key[] DEFAULT NULL,
    embedding vector DEFAULT NULL, target text DEFAULT NULL)
RETURNS float8 LANGUAGE plpgsql STABLE AS $$
DECLARE
    vote float8;
    amount float8;
    votes float8 := 0;
    total float8 := 0;
BEGIN
    -- Postgres raises where a product or a quotient underflows, so what would be that small counts as 0.
    FOR vote, amount IN
        EXECUTE format('SELECT vote, knn._float(target::numeric) FROM knn_store.%s_search($1)', knn._store_of(model))
        USING knn._request_for(
            query, embedding::real[], k, filter, among, exclude, task => 'regression', target => target)
    LOOP
        CONTINUE WHEN vote = 0;
        votes := votes + vote;
        total := total + CASE WHEN abs(amount) < 1e-323 / least(vote, 1) THEN 0 ELSE vote * amount END;
    END LOOP;
    RETURN CASE WHEN abs(total) < 1e-323 * greatest(votes, 1) THEN 0 ELSE total END / nullif(votes, 0);
END $$;
COMMENT ON FUNCTION knn.regress IS 'The mean target of the nearest rows; NULL if none can vote';
