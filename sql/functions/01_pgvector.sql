-- All that is used of pgvector. These bodies are bound to it now and inlined when called, so no other code names its
-- schema, and no role needs rights on it.

CREATE OR REPLACE FUNCTION knn._l2(a vector, b vector) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN a <-> b;
CREATE OR REPLACE FUNCTION knn._l2(a halfvec, b halfvec) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN a <-> b;
CREATE OR REPLACE FUNCTION knn._l1(a vector, b vector) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN a <+> b;
CREATE OR REPLACE FUNCTION knn._dot(a vector, b vector) RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN inner_product(a, b);
CREATE OR REPLACE FUNCTION knn._plus(a vector, b vector) RETURNS vector IMMUTABLE PARALLEL SAFE RETURN a + b;
CREATE OR REPLACE FUNCTION knn._minus(a vector, b vector) RETURNS vector IMMUTABLE PARALLEL SAFE RETURN a - b;
CREATE OR REPLACE FUNCTION knn._length(a vector) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN vector_norm(a);
CREATE OR REPLACE FUNCTION knn._direction(a vector) RETURNS vector IMMUTABLE PARALLEL SAFE RETURN l2_normalize(a);
CREATE OR REPLACE FUNCTION knn._dims(a vector) RETURNS integer IMMUTABLE PARALLEL SAFE RETURN vector_dims(a);
CREATE OR REPLACE FUNCTION knn._dims(a halfvec) RETURNS integer IMMUTABLE PARALLEL SAFE RETURN vector_dims(a);
CREATE OR REPLACE FUNCTION knn._bytes(a vector) RETURNS bytea IMMUTABLE PARALLEL SAFE RETURN vector_send(a);
-- A copy, so that a long value is fetched only once.
CREATE OR REPLACE FUNCTION knn._fetched(a vector) RETURNS vector IMMUTABLE PARALLEL SAFE RETURN subvector(a, 1, 16000);

CREATE OR REPLACE AGGREGATE knn._mean(vector) (
    SFUNC = vector_accum, STYPE = float8[], FINALFUNC = vector_avg, INITCOND = '{0}');
CREATE OR REPLACE AGGREGATE knn._mean(halfvec) (
    SFUNC = halfvec_accum, STYPE = float8[], FINALFUNC = halfvec_avg, INITCOND = '{0}');
