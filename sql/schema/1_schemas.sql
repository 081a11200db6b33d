-- IF NOT EXISTS would ask for the right to create, even where there is nothing to create.
IF to_regnamespace('knn') IS NULL THEN
    CREATE SCHEMA knn;
END IF;
COMMENT ON SCHEMA knn IS 'k-nearest neighbours: the functions to call';

-- Whoever may create here may create models, and others then run their code. So that takes a grant.
IF to_regnamespace('knn_store') IS NULL THEN
    CREATE SCHEMA knn_store;
END IF;
COMMENT ON SCHEMA knn_store IS 'k-nearest neighbours: what each model stores';

-- Changed only through knn._orders, which checks the caller.
CREATE TABLE knn._recipes (
    name text PRIMARY KEY,
    id text NOT NULL UNIQUE CHECK (id ~ '^m[0-9a-f]{12}$'),  -- Starts the name of each object of the model's store.
    recipe jsonb NOT NULL,
    layout jsonb NOT NULL                                    -- What the model's code must know of its fit.
) WITH (vacuum_truncate = false, toast.vacuum_truncate = false);  -- See knn._disable_vacuum_truncation.
