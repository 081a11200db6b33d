-- What sets upkeep off with nobody asking.

CREATE OR REPLACE FUNCTION knn._template_bell() RETURNS text IMMUTABLE RETURN $template$
CREATE CONSTRAINT TRIGGER {id}_rung AFTER INSERT ON {m}_bell INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION {m}_answer_bell();
ALTER TABLE {m}_bell ENABLE ALWAYS TRIGGER {id}_rung;

CREATE MATERIALIZED VIEW {m}_restored AS SELECT {m}_after_restore() AS checked;
$template$;
