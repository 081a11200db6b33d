-- A model's store: all that holds its data. No refresh adds a table, so a logical subscriber never lacks one.

CREATE OR REPLACE FUNCTION knn._template_tables() RETURNS text IMMUTABLE RETURN $template$
-- The keys of rows that have changed since they were indexed. NULL means that a change could not be recorded.
CREATE SEQUENCE {m}_logged;
CREATE TABLE {m}_log (
    xid xid8 DEFAULT pg_current_xact_id(),
    id bigint,
    at timestamptz DEFAULT clock_timestamp(),  -- Tells entries apart where another server's ids repeat.
    key {stored_type},
    PRIMARY KEY (xid, id, at)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

-- Set at random by a write that could not even reach the log.
CREATE SEQUENCE {m}_lost;

-- Whether writers left entries in the log. scheduling.sql explains its values.
CREATE SEQUENCE {m}_backlog MINVALUE 0;

-- A writer rings it to have a slice of upkeep done when it commits. It never keeps a row.
CREATE UNLOGGED TABLE {m}_bell ();

-- The latest merges, from which a client brings its cached rows up to date.
CREATE TABLE {m}_history (number bigint PRIMARY KEY, id uuid NOT NULL, keys {stored_type}[]);

-- One row, which changes at a refresh.
CREATE TABLE {m}_fit (
    one boolean PRIMARY KEY DEFAULT true,
    id uuid,
    recipe_id bigint,       -- An older transaction may use an older fit, but only of the same recipe.
    at timestamptz,
    scaling jsonb,
    sketching jsonb,
    basis knn._vector[],
    class_weights jsonb,
    balanced boolean,       -- The class weights were counted, not given.
    space knn._space,
    effects knn._shapes,
    sketcher knn._sketcher,
    graph jsonb,            -- While the index has its graph: the shares of large groups, then the efforts to use.
    is_private boolean NOT NULL DEFAULT false  -- It holds row values, and is not shared across row-level security.
) WITH (toast_tuple_target = 8160);
ALTER TABLE {m}_fit ALTER space SET STORAGE EXTERNAL, ALTER sketcher SET STORAGE EXTERNAL,
    ALTER basis SET STORAGE EXTERNAL, ALTER effects SET STORAGE EXTERNAL;
INSERT INTO {m}_fit DEFAULT VALUES;

-- One row, which changes at each slice of upkeep. Only whoever holds its lock changes the index.
CREATE TABLE {m}_state (
    one boolean PRIMARY KEY DEFAULT true,
    secret uuid NOT NULL DEFAULT gen_random_uuid(),
    policy_secret uuid,     -- For roles under row-level security. There is one only while no such role can read it.
    row_count bigint NOT NULL DEFAULT 0,
    merge_number bigint NOT NULL DEFAULT 0,
    merge_id uuid NOT NULL DEFAULT gen_random_uuid(),
    -- No entry is left in the log up to this one, but for those of transactions that were still open.
    last_xid xid8 NOT NULL DEFAULT '0',
    last_id bigint NOT NULL DEFAULT 0,
    open xid8[] NOT NULL DEFAULT '{}',
    -- The table as it was last seen, and those of its members whose rows the index and the log are known to cover.
    seen text[] NOT NULL DEFAULT '{}',
    checked text[] NOT NULL DEFAULT '{}',
    lost bigint NOT NULL DEFAULT 1,
    home oid,
    places jsonb,
    key_index oid,          -- An index that keeps the key unique at every moment.
    -- How far reconciling has come: first through the index, if `untidy`, then through one member after another.
    untidy boolean NOT NULL DEFAULT false,
    reached text,
    failure text,
    revoked_roles text[] NOT NULL DEFAULT '{}',  -- Roles that lost a grant on the store since the last refresh.
    classes jsonb           -- The class map of a calibrated model. See classes.sql.
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 200);
INSERT INTO {m}_state DEFAULT VALUES;

-- The index has two sides. A refresh fills the spare one while searches read the other.
-- Cells are a tree whose root is 0, or one tree for each group.
-- Every row lies, level by level, in the cell with the nearest centre.
-- Centres and sketches are in one of the two last columns, as the fit decides.
CREATE TABLE {m}_cells_a (
    id integer PRIMARY KEY,
    capacity integer NOT NULL,  -- How many rows a leaf takes before it is split; 0 for the cells above.
    parent bigint NOT NULL,
    radius float8 NOT NULL,
    vector knn._vector,
    halfvec knn._halfvec
) WITH (fillfactor = 80);
CREATE INDEX ON {m}_cells_a (parent);
CREATE INDEX ON {m}_cells_a (capacity) WHERE capacity >= 2147483646;  -- Those of a build that is under way.
CREATE TABLE {m}_rows_a (
    cell integer NOT NULL,
    vector knn._vector,
    halfvec knn._halfvec,
    key {stored_type} {by_bytes} NOT NULL,
    hash bigint NOT NULL        -- Of the values that the sketch was made from.
);
-- Stored plain, a vector is measured where it lies instead of being unpacked first.
ALTER TABLE {m}_cells_a ALTER vector SET STORAGE PLAIN, ALTER halfvec SET STORAGE PLAIN;
ALTER TABLE {m}_rows_a ALTER vector SET STORAGE PLAIN, ALTER halfvec SET STORAGE PLAIN;
CREATE TABLE {m}_cells_b (LIKE {m}_cells_a INCLUDING ALL) WITH (fillfactor = 80);
CREATE TABLE {m}_rows_b (LIKE {m}_rows_a INCLUDING ALL);
SELECT knn._index_rows('{id}', side) FROM unnest('{a, b}'::text[]) side;
SELECT knn._disable_vacuum_truncation(name::regclass) FROM knn._objects('{id}') WHERE kind = 'TABLE';
$template$;
