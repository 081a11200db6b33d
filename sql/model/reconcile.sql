-- Trust by content: after any doubt, compare each row's hash with the index, and log the keys that differ.

CREATE OR REPLACE FUNCTION knn._template_reconcile() RETURNS text IMMUTABLE RETURN $template$
-- Why the index cannot follow the table for now, if it cannot.
CREATE OR REPLACE FUNCTION {m}_obstacle(state {m}_state) RETURNS text
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    source oid := to_regclass({source_name});
    recipe jsonb := (SELECT recipe FROM knn._recipes WHERE id = '{id}');
BEGIN
    RETURN CASE
        WHEN recipe IS NULL OR (SELECT scaling IS NULL FROM {m}_fit) THEN 'it has no fit'
        WHEN pg_relation_size('{m}_cells_{side}') = 0 THEN 'it was restored without its index'
        ELSE coalesce(knn._damage('{id}', recipe, state.home, state.places), knn._unwatched(source, '{id}'), CASE
            WHEN row_security_active(source) OR NOT has_table_privilege(source, 'SELECT')
            THEN format('role %I, which its index belongs to, may not read every row', current_user)
            WHEN pg_get_userbyid(knn._owner(source)) NOT IN (current_user, {table_owner})
            THEN 'its table has a new owner'
            WHEN knn._is_exposed('{id}', source) THEN 'its table has row-level security, and its index not yet'
            WHEN knn._generated_from(source, {names}) <> {generated_from}
            THEN 'a generated column has a new expression' END) END;
END $body$;

-- Takes note of a new stamp, and goes on trusting only the members that it leaves as they were.
-- With `lost`, changes went unrecorded, and it trusts none.
CREATE OR REPLACE FUNCTION {m}_doubt(state {m}_state, stamp knn._stamp, lost boolean) RETURNS {m}_state
LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    source oid := to_regclass({source_name});
    recipe jsonb := (SELECT recipe FROM knn._recipes WHERE id = '{id}');
BEGIN
    PERFORM knn._check_snapshot(source);
    lost := lost OR state.lost <> (SELECT last_value FROM {m}_lost);
    state.failure := {m}_obstacle(state);
    IF state.failure IS NULL THEN
        state.home := stamp.home;
        -- Sessions that have written keep plans for the old types, which fail, until the function's row changes.
        IF lost OR NOT state.seen <@ stamp.members THEN
            ALTER FUNCTION {m}_record() COST 100;
        END IF;
        state.places := knn._get_column_numbers(source, recipe);
        -- A column may have a new type, by which queries must then be read.
        UPDATE {m}_fit fit SET space = present
        FROM knn._space_of(knn._retyped(recipe), (SELECT scaling FROM {m}_fit)) present
        WHERE ((fit.space).forms, (fit.space).sized) <> (present.forms, present.sized);
    END IF;
    state.untidy := state.untidy OR lost OR state.seen = '{}' OR NOT state.seen <@ stamp.members;
    state.checked := ARRAY(SELECT member FROM unnest(stamp.members) member
        WHERE member = ANY (state.checked) AND NOT lost);
    state.seen := stamp.members;
    state.lost := (SELECT last_value FROM {m}_lost);
    state.reached := NULL;
    state.key_index := NULL;
    -- After a restore, the ids of transactions in the log are another server's.
    SELECT '0', 0, '{}' INTO state.last_xid, state.last_id, state.open;
    -- No keys describe what happened, so clients must read everything again.
    DELETE FROM {m}_history WHERE true;
    state.merge_id := gen_random_uuid();
    INSERT INTO {m}_history VALUES (state.merge_number, state.merge_id, '{}');
    RETURN state;
END $body$;

-- One step, over about `most` rows. It goes by key: between steps a row can move to another page and not be logged.
CREATE OR REPLACE FUNCTION {m}_reconcile(state {m}_state, most integer) RETURNS {m}_state
LANGUAGE plpgsql VOLATILE SET enable_mergejoin = on SET work_mem = '64MB' AS $body$
DECLARE
    member text := (SELECT min(each) FROM unnest(state.seen) each WHERE each <> ALL (state.checked));
    relation regclass := split_part(member, ' ', 1)::oid;
    part text;
    last text;
BEGIN
    IF state.untidy THEN
        EXECUTE $sql$
            SELECT r.key FROM {m}_rows_{side} r
            WHERE $1 IS NULL OR r.key > $1::{stored_type} ORDER BY 1 OFFSET $2 LIMIT 1
        $sql$ INTO last USING state.reached, most;
        EXECUTE $sql$
            INSERT INTO {m}_log (id, key)
            SELECT nextval('{m}_logged'), r.key FROM {m}_rows_{side} r
            WHERE ($1 IS NULL OR r.key > $1::{stored_type}) AND ($2 IS NULL OR r.key <= $2::{stored_type})
              AND NOT EXISTS (
                  SELECT FROM {source} _s WHERE {is_found} AND ({numbered} OR {stored_key} = r.key)
                    AND (NOT {numbered} OR $1 IS NULL OR {after:$1}))
        $sql$ USING state.reached, last;
        state.untidy := last IS NOT NULL;
    ELSE
        part := CASE WHEN has_table_privilege(relation, 'SELECT') AND NOT row_security_active(relation)
            THEN format('ONLY %s _s', relation)
            ELSE format('(SELECT * FROM %s WHERE tableoid = %s) _s', {source_name}, relation::oid) END;
        EXECUTE $sql$
            SELECT {key_text} FROM (
                SELECT {key_columns} FROM $sql$ || part || $sql$ WHERE {keyed} AND ($1 IS NULL OR {after:$1})
                ORDER BY {key_columns} OFFSET $2 LIMIT 1) _s
        $sql$ INTO last USING state.reached, most;
        -- Integers lie in the same order on both sides, which can then be read in step.
        EXECUTE $sql$
            INSERT INTO {m}_log (id, key)
            SELECT nextval('{m}_logged'), {stored_key} FROM (SELECT $3) q (sized), $sql$ || part || $sql$
            LEFT JOIN {m}_rows_{side} r ON r.key = {indexed_key}
                AND (NOT {numbered} OR $1 IS NULL OR r.key > $1::{stored_type})
            WHERE ($1 IS NULL OR {after:$1}) AND ($2 IS NULL OR {up_to:$2})
              AND CASE WHEN r.hash IS NULL THEN {indexed}
                  -- The hash does not cover targets, and a merge must see each class that the class map lacks.
                  ELSE r.hash <> ({hash}) OR $4 IS NOT NULL AND {votes} AND EXISTS (
                      SELECT FROM unnest({class_labels}) WITH ORDINALITY _c (label, target_number)
                      WHERE NOT $4 ? (_c.target_number || ':' || _c.label)) END
        $sql$ USING state.reached, last, (SELECT (space).sized FROM {m}_fit), state.classes;
        IF last IS NULL THEN
            state.checked := ARRAY(SELECT each FROM unnest(state.seen) each WHERE each = ANY (state.checked || member));
        END IF;
    END IF;
    state.reached := last;
    RETURN state;
END $body$;
$template$;
