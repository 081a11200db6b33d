-- All that other roles can read of a model. A view reads as its owner, but calls functions as its reader.

CREATE OR REPLACE FUNCTION knn._template_gate() RETURNS text IMMUTABLE RETURN $template$
CREATE OR REPLACE VIEW {m}_gate WITH (security_barrier) AS
-- Each fitted value depends on `admitted`, or a reader's condition could test it before the checks have run.
SELECT fit.id AS fit_id, fit.recipe_id, fit.at AS fitted_at,
       CASE WHEN admitted.restricted IS NOT NULL THEN fit.scaling END AS scaling,
       concat(fit.id, (admitted.stamp).types) AS version,
       coalesce(admitted.space, fit.space) AS space,
       CASE WHEN admitted.restricted IS NOT NULL THEN fit.effects END AS effects,
       admitted.restricted,
       -- A visible row must not share its key with a hidden one.
       CASE WHEN admitted.restricted AND access.trusted AND state.policy_secret IS NOT NULL AND {leakproof_key}
            THEN knn._key_index(to_regclass({source_name}), {key_names}) IS NOT NULL
            ELSE false END AS open_to_policies,
       (admitted.stamp).members,
       CASE WHEN access.trusted THEN state.key_index END AS key_index,
       -- Weights that were counted are no business of a role that sees only some rows.
       CASE WHEN NOT admitted.restricted AND {has_index} OR NOT fit.balanced
            THEN fit.class_weights END AS class_weights,
       CASE WHEN NOT admitted.restricted THEN fit.sketching END AS sketching,
       CASE WHEN NOT admitted.restricted THEN fit.basis END AS basis,
       CASE WHEN NOT admitted.restricted THEN fit.graph END AS graph,
       (fit.graph -> -1 -> 'k')::integer AS depth,
       CASE WHEN NOT admitted.restricted THEN state.row_count END AS row_count,
       CASE WHEN NOT admitted.restricted THEN state.failure END AS failure,
       CASE WHEN NOT admitted.restricted THEN state.untidy END AS untidy,
       CASE WHEN access.indexed THEN knn._ticket(state.secret) END AS ticket,
       CASE WHEN access.indexed THEN state.merge_number END AS merge_number,
       CASE WHEN access.indexed THEN state.merge_id END AS merge_id,
       -- With more than these, reading the table is quicker.
       CASE WHEN access.indexed THEN ARRAY(SELECT entry.key FROM {pending} entry LIMIT 50001) END AS pending,
       CASE WHEN access.indexed THEN ARRAY(SELECT entry.key FROM {pending} entry) END AS all_pending,
       CASE WHEN access.indexed THEN (
           SELECT sha256(coalesce(string_agg(int8send(entry.id) || timestamptz_send(entry.at), ''), ''))
           FROM {pending} entry) END AS digest,
       CASE WHEN access.indexed THEN state.classes END AS classes
FROM {m}_fit fit, {m}_state state, LATERAL (
    SELECT * FROM knn._admit('{id}', {has_index}, {source_name},
        {names},
        state.checked, state.home, state.places, fit.scaling, fit.is_private)
) admitted, LATERAL (
    SELECT trusted, trusted AND NOT admitted.restricted
    FROM (SELECT {has_index} AND admitted.trusted AND state.lost = (SELECT last_value FROM {m}_lost)
          OFFSET 0) checked (trusted)
) access (trusted, indexed);

CREATE OR REPLACE VIEW {m}_home AS SELECT (SELECT home FROM {m}_state), {table_owner}::name AS table_owner;

-- A join is not updatable, so no privilege on this view lets a role write the history.
CREATE OR REPLACE VIEW {m}_merges WITH (security_barrier) AS
SELECT number, id, keys FROM {m}_history, (SELECT) no_columns WHERE (SELECT ticket IS NOT NULL FROM {m}_gate);

-- Hands a ticket to a function that runs as the reader. The question comes through a setting.
CREATE OR REPLACE VIEW {m}_visible WITH (security_barrier) AS
SELECT proposed.keys, proposed.reach FROM {m}_state state, {m}_walk_visible(
    (SELECT knn._ticket(state.policy_secret) FROM {m}_gate WHERE open_to_policies),
    current_setting('knn.question'), current_setting('search_path')) proposed;
$template$;
