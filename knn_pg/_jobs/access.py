"""Who may read a job's output: no role that could not read its sources, unless the output's owner allows it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from knn_pg._db.steps import Query, Steps, execute, row, value
from knn_pg._inputs.values import as_json
from knn_pg._search import orm
from knn_pg.errors import Option, PermissionDenied

# Each relation that reading $1 reads. A child table is read with its parent's privileges and policies.
_RELATIONS = """
WITH RECURSIVE source (relation, origin) AS (
    SELECT unnest($1::text[])::regclass::oid, 'named'
    UNION
    SELECT dependency.* FROM source, LATERAL (
        SELECT d.refobjid, 'view' FROM pg_rewrite r
        JOIN pg_depend d ON d.classid = r.tableoid AND d.objid = r.oid AND d.refclassid = 'pg_class'::regclass
        WHERE r.ev_class = source.relation AND r.ev_type = '1' AND d.refobjid <> r.ev_class
        UNION SELECT inhrelid, 'child' FROM pg_inherits WHERE inhparent = source.relation) dependency
)
SELECT relation, origin FROM source
"""
# The tables that the plans in $1 scan. A partition stands for its root table, whose policies the query applied.
_RELATIONS_IN_PLAN = """
SELECT DISTINCT coalesce(pg_partition_root(c.oid)::oid, c.oid), 'select'
FROM jsonb_path_query($1::jsonb, 'strict $.** ? (exists (@."Relation Name"))') node
JOIN pg_namespace n ON n.nspname = node ->> 'Schema'
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = node ->> 'Relation Name'
"""
# The catalog does not record what a function reads. So if a view in $1 or a plan in $2 calls one, any table may be a
# source. A plan shows a call only as text.
_RELATIONS_BEHIND_FUNCTIONS = """
SELECT c.oid, 'function' FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'm', 'f') AND NOT c.relispartition
  AND n.nspname !~ '^(pg_.*|information_schema|knn|knn_store)$'
  AND EXISTS (
      SELECT FROM pg_proc p
      WHERE p.oid >= 16384 AND p.provolatile <> 'i'
        AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e')
        AND (p.oid IN (
                 SELECT d.refobjid FROM pg_rewrite r
                 JOIN pg_depend d ON d.classid = r.tableoid AND d.objid = r.oid AND d.refclassid = 'pg_proc'::regclass
                 WHERE r.ev_class = ANY ($1::oid[]))
             OR strpos($2::jsonb::text, trim('"' FROM to_json(quote_ident(p.proname) || '(')::text)) > 0))
"""


def _compose_policy_test(table: str) -> str:
    """SQL for whether the row-level security of `table`, an alias of pg_class, applies to the role `reader`."""
    return f"""({table}.relrowsecurity AND NOT reader.bypasses_policies
        AND ({table}.relforcerowsecurity OR NOT pg_has_role(reader.oid, {table}.relowner, 'USAGE')))"""


# What each role cannot read of each source. $1 is the output, and $2 to $4 are `Sources.parameters`. OID 0 is PUBLIC.
# Members of the current role can assume it, and so read the sources as the job does.
_RESTRICTIONS = f"""
WITH RECURSIVE reader (oid, name, bypasses_policies) AS (
    SELECT 0::oid, 'PUBLIC', false
    UNION ALL
    SELECT oid, quote_ident(rolname), rolbypassrls FROM pg_roles WHERE NOT pg_has_role(oid, current_user, 'MEMBER')
), restriction AS NOT MATERIALIZED (
    SELECT reader.oid AS role, c.oid::regclass::text AS source,
           origin <> 'child' AND {_compose_policy_test("c")} AND (
               SELECT bool_and(polpermissive) AND bool_or(pg_get_expr(polqual, polrelid) = 'true' AND EXISTS (
                   SELECT FROM unnest(polroles) role WHERE role = 0 OR pg_has_role(reader.oid, role, 'USAGE')))
               FROM pg_policy WHERE polrelid = c.oid AND polcmd IN ('r', '*')) IS NOT TRUE
           -- With a user mapping for each role, the remote server decides which rows a role sees.
           OR EXISTS (SELECT FROM pg_foreign_table JOIN pg_user_mappings ON srvid = ftserver
                      WHERE ftrelid = c.oid AND umuser <> 0) AS hides_rows,
           origin <> 'child' AND (
               NOT has_schema_privilege(reader.oid, c.relnamespace, 'USAGE')
               OR NOT has_any_column_privilege(reader.oid, c.oid, 'SELECT')
               OR EXISTS (
                   SELECT FROM pg_attribute
                   WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
                     AND (origin <> 'named' OR lower(attname COLLATE "default") IN (SELECT lower(unnest($4::text[]))))
                     AND NOT has_column_privilege(reader.oid, c.oid, attnum, 'SELECT'))) AS lacks_privilege
    FROM reader, unnest($2::oid[], $3::text[]) source (relation, origin) JOIN pg_class c ON c.oid = relation
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.oid <> $1::text::regclass
)"""
_NEW_OUTPUT_RESTRICTIONS = f"""{_RESTRICTIONS}, grantee AS (
    SELECT oid, name FROM reader
    WHERE oid IN (SELECT (aclexplode(relacl)).grantee FROM pg_class WHERE oid = $1::text::regclass)
)
SELECT EXISTS (SELECT FROM restriction WHERE role = 0 AND hides_rows),
       (SELECT string_agg(name, ', ') FROM grantee),
       (SELECT string_agg(name, ', ') FROM grantee
        WHERE EXISTS (SELECT FROM restriction WHERE role = grantee.oid AND lacks_privilege))
"""
# The output's rows are exposed by its partitions too and, unless it has row-level security, by views with their
# owner's privileges. A policy on the output, or a grant that default privileges did not make, is the owner's decision.
# But no grant covers rows that a source's policy hides, since the policy may be newer than the grant.
_FIRST_LEAK = f"""{_RESTRICTIONS}, exposed (relation) AS (
    SELECT $1::text::regclass::oid UNION SELECT relid FROM pg_partition_tree($1::text::regclass)
    UNION
    SELECT v.oid FROM exposed
    JOIN pg_class base ON base.oid = exposed.relation AND NOT base.relrowsecurity
    JOIN pg_depend d ON d.refclassid = base.tableoid AND d.refobjid = base.oid AND d.classid = 'pg_rewrite'::regclass
    JOIN pg_rewrite r ON r.oid = d.objid AND r.ev_type = '1'
    JOIN pg_class v ON v.oid = r.ev_class
    WHERE NOT EXISTS (SELECT FROM pg_options_to_table(v.reloptions)
                      WHERE CASE option_name WHEN 'security_invoker' THEN option_value::boolean END)
)
SELECT reader.name, output.oid::regclass::text, restriction.source, restriction.hides_rows,
       output.relkind IN ('v', 'm'), pg_has_role(reader.oid, output.relowner, 'USAGE'), output.relrowsecurity
FROM exposed JOIN pg_class output ON output.oid = exposed.relation AND output.relpersistence <> 't'
JOIN reader ON reader.name !~ '^pg_' AND has_any_column_privilege(reader.oid, output.oid, 'SELECT')
           AND NOT {_compose_policy_test("output")}
JOIN restriction ON restriction.role = reader.oid
WHERE restriction.hides_rows OR output.relkind IN ('r', 'p') AND restriction.lacks_privilege
  AND reader.oid <> output.relowner AND EXISTS (
    SELECT FROM pg_default_acl, aclexplode(defaclacl) by_default, aclexplode(output.relacl) actual
    WHERE defaclrole = output.relowner AND defaclobjtype = 'r' AND defaclnamespace IN (0, output.relnamespace)
      AND (by_default.grantee, by_default.privilege_type) = (reader.oid, 'SELECT')
      AND (actual.grantee, actual.privilege_type) = (reader.oid, 'SELECT'))
ORDER BY output.relkind IN ('v', 'm') DESC, reader.oid LIMIT 1
"""


@dataclass(frozen=True)
class Sources:
    """The relations that a job reads."""

    # Each OID, with how it was reached: "named", "view", "child", "select" or "function".
    relations: list[tuple[int, str]]
    column_names: list[str]  # Includes every column that the job reads of the "named" relations.

    @classmethod
    def from_tables(
        cls, tables: list[str], column_names: Iterable[str], filters: Any, selects: Iterable[Any]
    ) -> Steps[Sources]:
        """`selects` are the SQLAlchemy selects that gave `among` and `exclude`."""
        relations = yield from find_relations(tables)
        plans = []
        for query in map(orm._compiled, selects):
            plans.append((yield from value(f"EXPLAIN (VERBOSE, FORMAT JSON) {query.text}", *query.params)))
        relations += yield from execute(_RELATIONS_BEHIND_FUNCTIONS, [oid for oid, _ in relations], as_json(plans))
        relations += yield from execute(_RELATIONS_IN_PLAN, as_json(plans))
        return cls(relations, sorted({*column_names, *_list_filter_columns(filters)}))

    @property
    def parameters(self) -> tuple[list[int], list[str], list[str]]:
        return [oid for oid, _ in self.relations], [origin for _, origin in self.relations], self.column_names

    def contains_any(self, oids: Iterable[int]) -> bool:
        """Whether the job reads one of `oids` while it writes. A select has run by then."""
        return not {oid for oid, origin in self.relations if origin in ("named", "view", "child")}.isdisjoint(oids)


def find_relations(tables: list[str]) -> Steps[list[tuple[int, str]]]:
    """Return each relation that reading `tables` reads, as in `Sources.relations`."""
    return (yield from execute(_RELATIONS, tables))


def restrict_new_output(table: str, sources: Sources) -> Steps[None]:
    """Withdraw what default privileges and `pg_read_all_data` would disclose of the sources."""
    hides_rows, grantees, unauthorized = yield from row(_NEW_OUTPUT_RESTRICTIONS, table, *sources.parameters)
    if unauthorized:
        yield Query(f"REVOKE ALL ON {table} FROM {unauthorized}")
    if hides_rows:
        yield Query(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
        if grantees:  # Triggers and foreign keys bypass row-level security.
            yield Query(f"REVOKE TRIGGER, REFERENCES ON {table} FROM {grantees}")


def check_existing_output(table: str, sources: Sources) -> Steps[None]:
    """Raise if refilling `table` would disclose the sources. Its grants and policies are never changed."""
    if (leak := (yield from row(_FIRST_LEAK, table, *sources.parameters))) is None:
        return
    role, relation, source, hides_rows, is_view, is_owner, has_row_security = leak
    if not hides_rows:
        reason = f"has SELECT on {relation}, as default privileges grant it, but may not read what the job reads of"
        hint = f"Run REVOKE SELECT ON {relation} FROM {role}. To share it anyway, then grant SELECT on its columns."
    else:
        reason = f"can read all of {relation}, but not every row of"
        hint = f"Run ALTER TABLE {relation} ENABLE ROW LEVEL SECURITY, and share its rows with CREATE POLICY."
        if is_view or (has_row_security and not is_owner):
            hint = f"Revoke that role's SELECT on {relation}."
        elif is_owner:
            hint = f"Give {relation} another owner, or enable and force its row-level security."
    raise PermissionDenied(
        f"{table} cannot be replaced: role {role} {reason} {source}. {hint}",
        "Or name another table with {}.",
        Option("into"),
    )


def _list_filter_columns(part: Any) -> Iterator[str]:
    """A superset of the columns that a filter reads: each key or "column" value, and its prefixes up to a dot."""
    if isinstance(part, list):
        for item in part:
            yield from _list_filter_columns(item)
    elif isinstance(part, dict):
        for name, item in part.items():
            for path in [name, item] if name == "column" and isinstance(item, str) else [name]:
                segments = str(path).split(".")
                yield from (".".join(segments[: index + 1]) for index in range(len(segments)))
            yield from _list_filter_columns(item)
