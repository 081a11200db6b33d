-- These go when pgvector is dropped, and take every fit and index with them. Each model is then left with the copy
-- of its recipe, as after a restore without data.
IF _format IS NOT NULL THEN
    DROP TYPE knn._fit CASCADE;
    DELETE FROM knn._recipes WHERE true;
END IF;

-- pgvector's types under names of ours, which stay right when it moves to another schema.
CREATE DOMAIN knn._vector AS vector;
CREATE DOMAIN knn._halfvec AS halfvec;

-- What was fitted on a model's rows. The space and the sketcher follow from it.
CREATE TYPE knn._fit AS (
    scaling jsonb,          -- centre, scale, mean, deviation, mean_vector and shapes. NULL until there are rows.
    sketching jsonb,        -- vocabulary, known, spare, origin, lossless and half; graph, once it is measured
    basis knn._vector[],
    class_weights jsonb
);
