-- An argument of this array type takes keys as text, integers or UUIDs, with no cast.
CREATE DOMAIN knn.key AS text;
CREATE CAST (smallint[] AS knn.key[]) WITH INOUT AS IMPLICIT;
CREATE CAST (integer[] AS knn.key[]) WITH INOUT AS IMPLICIT;
CREATE CAST (bigint[] AS knn.key[]) WITH INOUT AS IMPLICIT;
CREATE CAST (uuid[] AS knn.key[]) WITH INOUT AS IMPLICIT;

-- A search's arguments. Everyone sets them by name, so a new one changes no signature.
CREATE TYPE knn._request AS (
    query jsonb,
    embedding real[],
    keys text[],        -- In place of a query: the rows to be similar to.
    k integer,
    skip integer,
    radius float8,
    filter jsonb,
    among text[],
    exclude text[],
    at_most jsonb,
    unlike text[],
    inner_search boolean,   -- One step of a larger search: k has no limit.
    any_group boolean,      -- Neither same= nor before= counts.
    bounded boolean,        -- Under before=, the planner is asked how many rows are early enough.
    task text,          -- classification or regression to vote; voters for just the rows that would
    target text,
    version text        -- What a client takes the model's version to be.
);

CREATE TYPE knn._neighbor AS (
    rank integer,
    key text,
    distance float8,
    target text,
    vote float8,
    number numeric,     -- A label that is a number, to order tied votes by.
    scores float8[]     -- Under adjust, for a client that votes by itself.
);

-- Shapes, as a level and a slope for each slot. Each output has `width` slots: the numbers', then the categories'.
CREATE TYPE knn._shapes AS (
    knots float8[],
    levels float8[],
    slopes float8[],
    slots jsonb,        -- By a category's number and a label's code.
    width integer,
    intercepts float8[],
    units float8[],     -- What an output is multiplied by to give an amount,
    relative boolean[], -- or its logarithm.
    classes jsonb       -- For each target, the codes of the labels that have an output, after one that has none.
);

-- The features by kind (numbers, categories, tags, vectors), with their fitted scaling.
CREATE TYPE knn._space AS (
    model text,
    names text[],
    kinds text[],
    forms text[],       -- how a value of the column's type is read
    places integer[],   -- in a query that is an array
    dims integer[],
    weights float8[],
    logged boolean[],
    centre float8[],
    factor float8[],
    mean float8[],      -- NULL unless missing values are imputed
    mean_vector real[],
    cosine boolean,
    sized boolean,      -- Each vector column's type fixes its length.
    before text[],      -- The name and the form of that column.
    place integer,      -- Of the latitude, which the longitude follows.
    knots float8[],     -- These four as in knn._shapes, under learned scaling. Categories then count as numbers.
    levels float8[],
    slopes float8[],
    slots jsonb
);

-- A query's features, logged and imputed, with as much of the space as it takes to measure from it.
CREATE TYPE knn._point AS (
    numbers float8[],
    labels text[],
    tags jsonb,
    components float8[],
    square float8,      -- Its squared length once scaled, for cosine.
    centre float8[],
    factor float8[],
    mean float8[],
    mean_vector real[],
    sized boolean,
    given float8[],     -- The numbers as they came.
    moment float8,      -- Only rows before this count.
    knots float8[],
    levels float8[],
    slopes float8[],
    slots jsonb,
    exact_moment numeric    -- `moment` without rounding.
);

-- What a role under row-level security asks of the index.
CREATE TYPE knn._question AS (
    point knn._point,
    labels text[],      -- Of its group.
    wanted integer,
    radius float8,
    depth integer,      -- As many rows as a graph may be asked for.
    sparsity float8,    -- How many rows there may be for each that the role sees.
    among text[]        -- The keys to choose from. NULL: all.
);

-- From a point to its sketch: a short vector whose distances are lower bounds of the true ones.
CREATE TYPE knn._sketcher AS (
    vocabulary bigint[],    -- the codes of each category feature, then of each tag feature
    known integer[],        -- how many of them each has
    spare integer[],        -- and how many slots it has for all other labels
    centre float8[],        -- these three for each dimension
    factor float8[],
    origin float8[],
    p float8,
    cosine boolean,
    place integer,          -- Of the latitude. A location takes three dimensions.
    lone boolean,           -- A row simply is its one vector.
    dims integer,
    largest float8,
    -- A row within d of a point has its sketch within d * stretch + per_length * |the point's sketch| + floor.
    stretch float8,
    stretch_l1 float8,
    per_length float8,
    floor float8
);

-- Which physical table this is. It differs after any change that could alter values without firing a trigger.
CREATE TYPE knn._stamp AS (
    home oid,               -- Our trigger, which a restore creates anew.
    types oid[],            -- Of the model's columns.
    members text[]          -- One for the table, and one for each partition. Each starts with its oid.
);
