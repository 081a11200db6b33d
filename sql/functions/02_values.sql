-- Single values: how they are spelled, read and measured.

CREATE OR REPLACE FUNCTION knn.format_version() RETURNS integer IMMUTABLE RETURN 3;
COMMENT ON FUNCTION knn.format_version IS 'The version of what these schemas store';

-- Goes up with each release that changes this code, so that clients know to replace it.
CREATE OR REPLACE FUNCTION knn._revision() RETURNS integer IMMUTABLE RETURN 1;

CREATE OR REPLACE FUNCTION knn._fail(state text, message text, hint text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE EXCEPTION USING ERRCODE = state, MESSAGE = message, HINT = hint;
END $$;

CREATE OR REPLACE FUNCTION knn._unfit(feature text, value jsonb, remedy text) RETURNS boolean STABLE
RETURN knn._fail('22023', format('Column "%s" cannot be %s', feature, left(value::text, 60)), remedy);

-- The same text in every session.
CREATE OR REPLACE FUNCTION knn._text(value anyelement) RETURNS text
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
SET DateStyle = ISO SET TimeZone = UTC SET IntervalStyle = iso_8601 SET extra_float_digits = 1 SET bytea_output = hex
AS $$
BEGIN
    RETURN value::text;
END $$;

CREATE OR REPLACE FUNCTION knn._code(label text) RETURNS bigint
LANGUAGE sql STABLE PARALLEL SAFE
RETURN coalesce(('x' || left(encode(sha256(convert_to(label, 'UTF8')), 'hex'), 16))::bit(64)::bigint, 0);

-- A cast raises where a numeric is too small for float8.
CREATE OR REPLACE FUNCTION knn._float(x numeric) RETURNS float8
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN abs(x) < 3e-324 THEN 0 ELSE x::float8 END;

-- A column as a number, where it is present. Dates and times count in seconds.
-- Postgres picks among these by the column's present type, so code that calls them outlasts a change of type.
CREATE OR REPLACE FUNCTION knn._amount(x float8) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN x;
CREATE OR REPLACE FUNCTION knn._amount(x numeric) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN knn._float(x);
CREATE OR REPLACE FUNCTION knn._amount(x boolean) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN x::integer;
CREATE OR REPLACE FUNCTION knn._amount(x date) RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN (x - '1970-01-01'::date) * 86400::float8;
CREATE OR REPLACE FUNCTION knn._amount(x timestamp) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN date_part('epoch', x);
CREATE OR REPLACE FUNCTION knn._amount(x timestamptz) RETURNS float8 STABLE PARALLEL SAFE RETURN date_part('epoch', x);
CREATE OR REPLACE FUNCTION knn._amount(x interval) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN date_part('epoch', x);

CREATE OR REPLACE FUNCTION knn._present(x float8) RETURNS boolean IMMUTABLE PARALLEL SAFE
RETURN abs(x) <= 1e100::float8;
CREATE OR REPLACE FUNCTION knn._present(x numeric) RETURNS boolean IMMUTABLE PARALLEL SAFE RETURN abs(x) <= 1e100;
CREATE OR REPLACE FUNCTION knn._present(x boolean) RETURNS boolean IMMUTABLE PARALLEL SAFE RETURN x IS NOT NULL;
CREATE OR REPLACE FUNCTION knn._present(x date) RETURNS boolean IMMUTABLE PARALLEL SAFE RETURN isfinite(x);
CREATE OR REPLACE FUNCTION knn._present(x timestamp) RETURNS boolean IMMUTABLE PARALLEL SAFE RETURN isfinite(x);
CREATE OR REPLACE FUNCTION knn._present(x timestamptz) RETURNS boolean IMMUTABLE PARALLEL SAFE RETURN isfinite(x);
CREATE OR REPLACE FUNCTION knn._present(x interval) RETURNS boolean IMMUTABLE PARALLEL SAFE RETURN isfinite(x);

-- Whether a column's value precedes a query's, in the column's own precision. The query's is given as knn._number and
-- as knn._parse_exact_number read it. Exact seconds are slow to extract, so only close timestamps are compared by them.
CREATE OR REPLACE FUNCTION knn._precedes(x float8, rounded float8, exact numeric) RETURNS boolean
IMMUTABLE PARALLEL SAFE RETURN x < rounded;
CREATE OR REPLACE FUNCTION knn._precedes(x smallint, rounded float8, exact numeric) RETURNS boolean
IMMUTABLE PARALLEL SAFE RETURN x < rounded OR x = rounded AND x < exact;
CREATE OR REPLACE FUNCTION knn._precedes(x integer, rounded float8, exact numeric) RETURNS boolean
IMMUTABLE PARALLEL SAFE RETURN x < rounded OR x = rounded AND x < exact;
CREATE OR REPLACE FUNCTION knn._precedes(x bigint, rounded float8, exact numeric) RETURNS boolean
IMMUTABLE PARALLEL SAFE RETURN x < rounded OR x = rounded AND x < exact;
CREATE OR REPLACE FUNCTION knn._precedes(x numeric, rounded float8, exact numeric) RETURNS boolean
IMMUTABLE PARALLEL SAFE RETURN x < exact;
CREATE OR REPLACE FUNCTION knn._precedes(x date, rounded float8, exact numeric) RETURNS boolean
IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN isfinite(x)
    THEN knn._amount(x) < rounded OR knn._amount(x) = rounded AND extract(epoch FROM x) < exact END;
CREATE OR REPLACE FUNCTION knn._precedes(x timestamp, rounded float8, exact numeric) RETURNS boolean
IMMUTABLE PARALLEL SAFE RETURN date_part('epoch', x) < rounded - 1
    OR date_part('epoch', x) < rounded + 1 AND extract(epoch FROM x) < exact;
CREATE OR REPLACE FUNCTION knn._precedes(x timestamptz, rounded float8, exact numeric) RETURNS boolean
STABLE PARALLEL SAFE RETURN date_part('epoch', x) < rounded - 1
    OR date_part('epoch', x) < rounded + 1 AND extract(epoch FROM x) < exact;
CREATE OR REPLACE FUNCTION knn._precedes(x interval, rounded float8, exact numeric) RETURNS boolean
IMMUTABLE PARALLEL SAFE RETURN extract(epoch FROM x) < exact;

-- A number as a label: text that is equal just where the numbers are.
CREATE OR REPLACE FUNCTION knn._digits(x smallint) RETURNS text IMMUTABLE PARALLEL SAFE RETURN x::text;
CREATE OR REPLACE FUNCTION knn._digits(x integer) RETURNS text IMMUTABLE PARALLEL SAFE RETURN x::text;
CREATE OR REPLACE FUNCTION knn._digits(x bigint) RETURNS text IMMUTABLE PARALLEL SAFE RETURN x::text;
CREATE OR REPLACE FUNCTION knn._digits(x numeric) RETURNS text IMMUTABLE PARALLEL SAFE
RETURN nullif(trim_scale(x)::text, 'NaN');
CREATE OR REPLACE FUNCTION knn._digits(x real) RETURNS text STABLE PARALLEL SAFE
RETURN knn._digits(knn._text(x)::numeric);
CREATE OR REPLACE FUNCTION knn._digits(x float8) RETURNS text STABLE PARALLEL SAFE
RETURN knn._digits(knn._text(x)::numeric);

-- Small enough to square, and still infinite in float32.
CREATE OR REPLACE FUNCTION knn._clamped(x float8) RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN least(greatest(x, -1e142::float8), 1e142::float8);

-- Under cosine, all the numbers of a row that has a huge one, in the same direction but small enough to square.
CREATE OR REPLACE FUNCTION knn._tamed(x float8, largest float8) RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN largest < 1e142 THEN x WHEN abs(x) > 1e100 THEN x * 2::float8 ^ -400 ELSE 0 END;

-- Clear of zero, so that no difference from a tiny value underflows when it is scaled and squared.
CREATE OR REPLACE FUNCTION knn._off_zero(x float8, factor float8) RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN abs(x) > 1e-100 / (factor + 1e-112) THEN x ELSE 1e-100 / (factor + 1e-112) END;

CREATE OR REPLACE FUNCTION knn._floats(list jsonb) RETURNS float8[] IMMUTABLE
RETURN translate(list::text, '[]', '{}')::float8[];

-- Its mean radius, in kilometres.
CREATE OR REPLACE FUNCTION knn._earth() RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN 6371.0088::float8;

-- sign(x) * log1p(|x|). Postgres has no log1p, and ln(1 + x) loses the digits of a small x.
CREATE OR REPLACE FUNCTION knn._log(x float8) RETURNS float8
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN abs(x) >= 1 THEN sign(x) * ln(1 + abs(x))
            WHEN abs(x) > 1e-20::float8 THEN 2 * atanh(x / (2 + abs(x)))
            ELSE x END;

-- The great circle in km. Exactly 0 at a pole, and between 180 east and west. No square of 1e-90 underflows.
CREATE OR REPLACE FUNCTION knn._arc(lat float8, lon float8, other_lat float8, other_lon float8) RETURNS float8
IMMUTABLE PARALLEL SAFE
RETURN 2 * knn._earth() * asin(sqrt(least(1,
    sin(radians(greatest(abs(lat - other_lat), 1e-90::float8)) / 2) ^ 2
    + sin(radians(90 - abs(lat))) * sin(radians(90 - abs(other_lat)))
      * sin(radians(greatest(least(abs(lon - other_lon), 360 - abs(lon - other_lon)), 1e-90::float8)) / 2) ^ 2)));

-- A place as a point in space, in km. The straight line between two is never longer than their arc.
CREATE OR REPLACE FUNCTION knn._in_space(lat float8, lon float8) RETURNS float8[] IMMUTABLE PARALLEL SAFE
RETURN ARRAY[knn._earth() * cos(radians(lat + 1e-90::float8)) * cos(radians(lon + 1e-90::float8)),
             knn._earth() * cos(radians(lat + 1e-90::float8)) * sin(radians(lon + 1e-90::float8)),
             knn._earth() * sin(radians(lat + 1e-90::float8))];

CREATE OR REPLACE FUNCTION knn._is_iso_8601(value text) RETURNS boolean IMMUTABLE
RETURN value ~ ('^(-?[Ii]nfinity|[0-9]{4,}-[0-9]{2}-[0-9]{2}'
                || '([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.][0-9]+)?)?(Z|[-+][0-9]{2}(:?[0-9]{2}){0,2})?)?( BC)?)$');

-- ISO 8601 alone: Postgres would read 01/02/2024 by the session's DateStyle. A time without a zone is in UTC.
CREATE OR REPLACE FUNCTION knn._moment(spelled text) RETURNS timestamptz
LANGUAGE plpgsql STABLE STRICT SET TimeZone = UTC AS $$
BEGIN
    IF NOT knn._is_iso_8601(spelled) THEN
        RAISE data_exception USING MESSAGE = format('"%s" is not an ISO 8601 date or time', left(spelled, 60));
    END IF;
    RETURN spelled::timestamptz;
END $$;

-- A query's timestamp. Postgres would round nanoseconds, which NumPy and Arrow truncate on their way to a batch.
CREATE OR REPLACE FUNCTION knn._parse_query_timestamp(value text) RETURNS timestamptz STABLE
RETURN knn._moment(regexp_replace(value, '([.][0-9]{6})[0-9]+', E'\\1'));

-- Under IntervalStyle = sql_standard, a leading minus sign would apply to every field.
CREATE OR REPLACE FUNCTION knn._parse_interval(value text) RETURNS interval
LANGUAGE plpgsql STABLE STRICT SET IntervalStyle = postgres AS $$ BEGIN RETURN value::interval; END $$;

-- As to_jsonb, with the same result in every session.
CREATE OR REPLACE FUNCTION knn._to_jsonb(value anyelement) RETURNS jsonb
LANGUAGE plpgsql STABLE STRICT
SET DateStyle = ISO SET TimeZone = UTC SET IntervalStyle = iso_8601 SET extra_float_digits = 1 SET bytea_output = hex
AS $$ BEGIN RETURN to_jsonb(value); END $$;

CREATE OR REPLACE FUNCTION knn._get_base_type(type regtype) RETURNS regtype
LANGUAGE plpgsql STABLE AS $$
BEGIN
    WHILE type::oid >= 16384 AND EXISTS (SELECT FROM pg_catalog.pg_type WHERE oid = type AND typtype = 'd') LOOP
        type := (SELECT typbasetype FROM pg_catalog.pg_type WHERE oid = type);
    END LOOP;
    RETURN type;
END $$;

-- Whether a type is known to be parsed alike in every session. It needs no catalog lookup.
CREATE OR REPLACE FUNCTION knn._is_plain_type(type regtype) RETURNS boolean IMMUTABLE
RETURN type = ANY ('{int2, int4, int8, float4, float8, numeric, text, varchar, bpchar, uuid, bool,
                     int8[], numeric[], text[], uuid[]}'::regtype[]);

-- Parses a value under fixed settings. A date that does not start with its year is refused as ambiguous.
CREATE OR REPLACE FUNCTION knn._reformat(value text, type regtype) RETURNS text
LANGUAGE plpgsql STABLE STRICT SET DateStyle = 'ISO, MDY' SET TimeZone = UTC SET IntervalStyle = postgres AS $$
BEGIN
    IF value ~ '(^|[^-0-9:./])[0-9]{1,2}[-./][0-9]{1,2}[-./][0-9]' THEN
        RAISE data_exception
        USING MESSAGE = format('"%s" has a date that does not start with its year', left(value, 60));
    END IF;
    EXECUTE format('SELECT knn._text($1::%s)', type) INTO value USING value;
    RETURN value;
END $$;

-- The text of a value that a user gave, rewritten so that every session parses it as the same value of `type`.
-- A time without a zone is in UTC, and a type without a zone holds times in UTC.
CREATE OR REPLACE FUNCTION knn._canonicalize(value text, type regtype) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    category "char";
    element_type regtype;
    elements text[];
BEGIN
    IF knn._is_plain_type(type) THEN
        RETURN value;
    ELSIF type = 'timestamptz'::regtype THEN
        RETURN knn._text(knn._moment(value));
    ELSIF type = ANY ('{date, timestamp}'::regtype[]) THEN
        RETURN knn._text(timezone('UTC', knn._moment(value)));
    ELSIF type = 'interval'::regtype THEN
        RETURN knn._text(knn._parse_interval(value));
    END IF;
    SELECT typcategory, knn._get_base_type(typelem) INTO category, element_type
    FROM pg_catalog.pg_type WHERE oid = type;
    IF category = 'R' OR type = 'timetz'::regtype THEN
        RETURN knn._reformat(value, type);
    ELSIF category = 'A' AND EXISTS (
        SELECT FROM pg_catalog.pg_type WHERE oid = element_type AND typcategory IN ('D', 'T', 'R')) THEN
        elements := value;
        IF array_ndims(elements) > 1 THEN
            RETURN knn._reformat(value, type);
        END IF;
        RETURN ARRAY(SELECT knn._canonicalize(
            -- A stored model's `where` can have such dates, which mean the same under every DateStyle.
            CASE WHEN element_type = ANY ('{date, timestamp, timestamptz}'::regtype[])
                      AND element ~ '^[0-9]{4}' AND NOT knn._is_iso_8601(element)
                 THEN knn._reformat(element, 'timestamptz') ELSE element END, element_type)
            FROM unnest(elements) element);
    END IF;
    RETURN value;
END $$;

-- Keys or labels, from their text to the type of `sample`.
CREATE OR REPLACE FUNCTION knn._typed(texts text[], sample anyarray, what text, name text) RETURNS anyarray
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT knn._is_plain_type(pg_typeof(sample)) THEN
        texts := knn._canonicalize(texts::text, pg_typeof(sample));
    END IF;
    sample := texts;
    RETURN sample;
EXCEPTION WHEN data_exception THEN
    RAISE EXCEPTION USING ERRCODE = '22023', MESSAGE = format('%s does not fit column "%s"', what, name),
        DETAIL = format('Postgres says: %s.', SQLERRM), HINT = 'Give values such as that column holds.';
END $$;

-- A query's value for a number feature, or NULL if it is missing.
CREATE OR REPLACE FUNCTION knn._number(value jsonb, form text, feature text) RETURNS float8
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    spelled text := value #>> '{}';
    number float8;
BEGIN
    IF jsonb_typeof(value) = 'boolean' THEN
        number := value::boolean::integer;
    ELSIF jsonb_typeof(value) = 'number' OR form IN ('number', 'real') OR spelled IN ('NaN', 'nan') THEN
        number := CASE WHEN abs(spelled::numeric) < 1e101 THEN knn._float(spelled::numeric) END;
    ELSIF form = 'bool' THEN
        number := spelled::boolean::integer;
    ELSIF form IN ('time', 'interval') THEN
        number := date_part('epoch', knn._parse_interval(spelled));
    ELSE
        number := date_part('epoch', knn._parse_query_timestamp(spelled));
    END IF;
    IF form = 'real' AND abs(number) < 3e38 THEN
        number := CASE WHEN abs(number) > 1e-45 THEN number::real ELSE 0 END;
    END IF;
    RETURN CASE WHEN abs(number) <= 1e100 THEN number END;
EXCEPTION WHEN data_exception THEN
    RETURN knn._unfit(feature, value,
        CASE WHEN form IN ('date', 'timestamp') THEN 'Give a date such as "2024-01-31".'
             WHEN form = 'bool' THEN 'Give true or false.' ELSE 'Give a number.' END);
END $$;

-- The same without rounding, for a value that knn._number has found present.
CREATE OR REPLACE FUNCTION knn._parse_exact_number(value jsonb, form text) RETURNS numeric
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN CASE
        WHEN jsonb_typeof(value) = 'boolean' THEN value::boolean::integer
        WHEN jsonb_typeof(value) = 'number' OR form IN ('number', 'real') THEN (value #>> '{}')::numeric
        WHEN form IN ('time', 'interval') THEN extract(epoch FROM knn._parse_interval(value #>> '{}'))
        ELSE extract(epoch FROM knn._parse_query_timestamp(value #>> '{}')) END;
END $$;

-- A query's value for a category or a tag, spelled as its column would spell it.
CREATE OR REPLACE FUNCTION knn._label(value jsonb, form text, feature text) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    spelled text := value #>> '{}';
BEGIN
    IF jsonb_typeof(value) IN ('array', 'object') THEN
        RAISE data_exception;
    END IF;
    RETURN CASE form WHEN 'number' THEN nullif(trim_scale(spelled::numeric)::text, 'NaN')
                     WHEN 'bool' THEN spelled::boolean::text
                     WHEN 'uuid' THEN spelled::uuid::text
                     WHEN 'padded' THEN rtrim(spelled)
                     WHEN 'caseless' THEN lower(spelled)
                     ELSE spelled END;
EXCEPTION WHEN data_exception THEN
    RETURN knn._unfit(feature, value, 'Give one value of the type that its column has.');
END $$;

-- A query's value for a vector feature, or NULL if it is missing.
CREATE OR REPLACE FUNCTION knn._components_in(value jsonb, feature text) RETURNS real[]
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN translate(value #>> '{}', '[]', '{}')::real[];
EXCEPTION WHEN data_exception THEN
    RETURN knn._unfit(feature, value, 'Give a list of numbers that fit in float32.');
END $$;

CREATE OR REPLACE FUNCTION knn._unit(vector real[]) RETURNS float8[]
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    length float8 := (SELECT sqrt(sum(x * x)) FROM (SELECT unnest(vector::float8[])) components (x));
BEGIN
    RETURN CASE WHEN length = 0 THEN vector::float8[] ELSE ARRAY(SELECT unnest(vector) / length) END;
END $$;

-- The p-norm, relative to the largest gap: Postgres raises where a power overflows or underflows.
CREATE OR REPLACE FUNCTION knn._norm(gaps float8[], p float8) RETURNS float8
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    gap float8;
    top float8 := 0;
    total float8 := 0;
    negligible float8;
BEGIN
    FOREACH gap IN ARRAY gaps LOOP
        top := greatest(top, gap);
    END LOOP;
    IF top < 1e-90 OR p = 'Infinity' THEN
        RETURN top;
    END IF;
    negligible := top * 10 ^ (-30 / p);
    FOREACH gap IN ARRAY gaps LOOP
        total := total + CASE WHEN gap > negligible THEN (gap / top) ^ p ELSE 0 END;
    END LOOP;
    RETURN top * total ^ (1 / p);
END $$;

-- A zero vector is at distance 1. What is below 2^-48 is rounding, so that parallel rows tie.
CREATE OR REPLACE FUNCTION knn._cosine(dot float8, square float8, query_square float8) RETURNS float8
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    lengths float8 := sqrt(square) * sqrt(query_square);
BEGIN
    RETURN CASE WHEN least(square, query_square) < 1e-180::float8 THEN 1
                WHEN lengths - dot < lengths * 2::float8 ^ -48 THEN 0
                ELSE (lengths - dot) / lengths END;
END $$;

-- The float64 distance between two vectors, Euclidean or cosine, without unpacking them where that can be done.
-- A float32 difference and its rounding error (Knuth's two-sum) add up to the true one, and lengths sum in float64.
CREATE OR REPLACE FUNCTION knn._between(a vector, b vector, cosine boolean) RETURNS float8
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    x knn._vector := knn._fetched(a);
    x_length float8 := knn._length(x);
    b_length float8 := knn._length(b);
    gap knn._vector;
    rest knn._vector;
    square float8;
BEGIN
    IF x_length + b_length BETWEEN 1e-6 AND 1e18 THEN
        gap := knn._minus(x, b);
        rest := knn._minus(gap, x);
        square := knn._length(gap) ^ 2
            + 2 * knn._dot(gap, knn._minus(knn._minus(x, knn._minus(gap, rest)), knn._plus(b, rest)));
        IF NOT cosine AND square > 1e-16 THEN
            RETURN sqrt(square);
        ELSIF cosine AND x_length BETWEEN b_length / 8 AND b_length * 8 THEN
            square := (square - (x_length - b_length) ^ 2) / (2 * x_length * b_length);
            IF square > 1e-3 THEN
                RETURN square;
            END IF;
        END IF;
    END IF;
    RETURN (
        SELECT CASE WHEN cosine THEN knn._cosine(sum(s * t), sum(s * s), sum(t * t))
            ELSE sqrt(sum((s - t) * (s - t))) END
        FROM (SELECT unnest(x::real[]::float8[]), unnest(b::real[]::float8[])) pairs (s, t));
END $$;
