"""Queries on the system catalogs. Unless noted, the first parameter is a quoted table name.

A query with structured results returns JSON text, which every driver reads alike.
"""

BUILT_IN_TYPES = """
    SELECT attname, typname FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
    WHERE attrelid = to_regclass(?) AND typnamespace = 'pg_catalog'::regnamespace
"""

# A lateral subquery on `atttypid` and `atttypmod` that resolves domains and arrays. `properties`
# has the fields of `ColumnType`. An array of arrays, or one whose literal has another delimiter
# than the comma, is not resolved, and so is transferred as text.
TYPE_PROPERTIES = """
    WITH RECURSIVE chain (type_id, modifier, is_array, depth) AS (
        SELECT atttypid, atttypmod, false, 0
        UNION ALL
        SELECT CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
            CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END,
            is_array OR typtype != 'd', depth + 1
        FROM chain JOIN pg_type t ON t.oid = type_id
        WHERE typtype = 'd' OR typoutput = 'array_out'::regproc AND typdelim = ',' AND (
            SELECT typcategory != 'A' FROM pg_type element WHERE element.oid = t.typelem
        )
    )
    SELECT type_id, json_build_array(
        CASE WHEN typnamespace = 'pg_catalog'::regnamespace THEN typname END, modifier, is_array,
        format_type(CASE WHEN is_array THEN typarray ELSE type_id END, modifier),
        format_type(CASE WHEN is_array THEN typarray ELSE type_id END, -1),
        scale(0::money::numeric), typcategory
    ) AS properties
    FROM (SELECT * FROM chain ORDER BY depth DESC LIMIT 1) AS base
    JOIN pg_type ON pg_type.oid = type_id
"""

# The parameters are the type OIDs and the modifiers of a query's columns.
RESULT_TYPES = f"""
    SELECT properties::text
    FROM unnest(?::oid[], ?::int4[]) WITH ORDINALITY AS result (atttypid, atttypmod, number),
        LATERAL ({TYPE_PROPERTIES}) AS resolved
    ORDER BY number
"""

_COLUMNS = f"""
    SELECT json_agg(json_build_object(
        'name', attname,
        'type', properties,
        'definition', format_type(atttypid, atttypmod) || coalesce(
            ' COLLATE ' || nullif(attcollation, 0)::regcollation::text, ''
        ),
        'has_deterministic_collation', coalesce(
            (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true
        ),
        'equality_operator', coalesce((
            SELECT 'OPERATOR(' || oprnamespace::regnamespace::text || '.=)' FROM pg_operator
            WHERE oprname = '=' AND oprleft = type_id AND oprright = type_id
                AND NOT (properties ->> 2)::bool
            ORDER BY oid LIMIT 1
        ), '='),
        'has_default', atthasdef,
        'identity', attidentity::text,
        'is_generated', attgenerated != '',
        'sequence', sequence_id::text,
        'can_set_sequence', has_sequence_privilege(sequence_id::oid, 'UPDATE')
            AND has_sequence_privilege(sequence_id::oid, 'SELECT')
    ) ORDER BY attnum)
    FROM pg_attribute, LATERAL ({TYPE_PROPERTIES}) AS resolved, LATERAL (
        SELECT CASE WHEN attidentity != '' THEN (
            SELECT objid FROM pg_depend JOIN pg_sequence ON seqrelid = objid
            WHERE refclassid = 'pg_class'::regclass AND refobjid = attrelid
                AND refobjsubid = attnum AND classid = 'pg_class'::regclass AND deptype = 'i'
        ) WHEN atthasdef THEN (
            SELECT refobjid FROM pg_attrdef JOIN pg_depend ON objid = pg_attrdef.oid
            JOIN pg_sequence ON seqrelid = refobjid
            WHERE adrelid = attrelid AND adnum = attnum AND classid = 'pg_attrdef'::regclass
                AND refclassid = 'pg_class'::regclass
                AND pg_get_expr(adbin, adrelid) ~ '^nextval[(][^()]*[)]$'
        ) END::regclass AS sequence_id OFFSET 0
    ) AS sequences
    WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped
"""

# The columns of each unique index, and whether ON CONFLICT can use it. There are none if the table
# has a trigger or rule: a row that ON CONFLICT turns into an update has already fired insert
# triggers. An index with its own collation or operator class compares keys unlike its columns.
_UNIQUE_INDEXES = """
    SELECT json_agg(json_build_array(
        ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = t.oid AND attnum = ANY(indkey)),
        indimmediate AND indisvalid AND NOT EXISTS (
            SELECT FROM generate_series(0, indnkeyatts - 1) AS number
            JOIN pg_attribute ON attrelid = t.oid AND attnum = indkey[number]
            JOIN pg_opclass ON pg_opclass.oid = indclass[number]
            WHERE attcollation != indcollation[number] OR NOT opcdefault
        )
    ))
    FROM pg_index
    WHERE indrelid = t.oid AND relkind = 'r' AND NOT relhasrules AND NOT relhassubclass
        AND indisunique AND indpred IS NULL AND indexprs IS NULL AND indnatts = indnkeyatts
        AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = t.oid AND NOT tgisinternal)
"""

# COPY bypasses rules, and rejects views and tables with row-level security.
TABLE_DEFINITION = f"""
    SELECT json_build_object(
        'columns', ({_COLUMNS}),
        'unique_indexes', ({_UNIQUE_INDEXES}),
        'accepts_copy', relkind != 'v' AND NOT row_security_active(t.oid) AND NOT EXISTS (
            SELECT FROM pg_rewrite WHERE ev_class = t.oid AND ev_type = '3'
        )
    )::text
    FROM pg_class t WHERE t.oid = to_regclass(?) AND relkind IN ('r', 'p', 'v', 'm', 'f')
"""

# A value that changes with `TABLE_DEFINITION`, and takes a tenth of its time to plan: the versions
# of the catalog rows that describe the table, and the settings that resolve names and privileges.
TABLE_VERSION = """
    SELECT concat_ws(
        ' ', t.oid, t.xmin, t.ctid, current_user, current_setting('search_path'),
        current_setting('lc_monetary'), row_security_active(t.oid),
        ARRAY(
            SELECT concat(xmin, ctid, format_type(atttypid, atttypmod)) FROM pg_attribute
            WHERE attrelid = t.oid AND attnum > 0
        ),
        ARRAY(SELECT concat(xmin, ctid) FROM pg_attrdef WHERE adrelid = t.oid),
        ARRAY(SELECT concat(xmin, ctid) FROM pg_index WHERE indrelid = t.oid),
        ARRAY(SELECT oid FROM pg_trigger WHERE tgrelid = t.oid),
        ARRAY(SELECT oid FROM pg_rewrite WHERE ev_class = t.oid)
    )
    FROM pg_class t WHERE t.oid = to_regclass(?)
"""

# Whether an UPDATE of one row can affect another, or see its result. The second parameter is the
# names of the assigned columns.
HAS_DEPENDENT_UPDATES = """
    SELECT relkind != 'r' OR relhasrules OR relhassubclass OR relrowsecurity
        OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = t.oid AND NOT tgisinternal)
        OR EXISTS (
            SELECT FROM pg_index JOIN pg_attribute ON attrelid = indrelid
            WHERE indrelid = t.oid AND (indisunique OR indisexclusion) AND (
                indexprs IS NOT NULL OR indpred IS NOT NULL
                OR attnum = ANY(indkey) AND (attname = ANY(names) OR attgenerated != '')
            )
        )
    FROM (SELECT to_regclass(?), ?::text[]) AS target (id, names) JOIN pg_class t ON t.oid = id
"""

# The relations from which a DELETE can remove rows: the table, its partitions and inheritance
# children, and the tables behind a view.
_DELETED_RELATIONS = """
    WITH RECURSIVE deleted (id) AS (
        SELECT to_regclass(?)::oid
        UNION
        SELECT child FROM deleted, LATERAL (
            SELECT inhrelid FROM pg_inherits WHERE inhparent = id
            UNION ALL
            SELECT refobjid FROM pg_rewrite JOIN pg_depend ON objid = pg_rewrite.oid
            WHERE ev_class = id AND ev_type = '1' AND classid = 'pg_rewrite'::regclass
                AND refclassid = 'pg_class'::regclass
        ) AS children (child)
    )
"""

# Each foreign key through which a DELETE changes another table: its name, action and table, and
# a query for whether it would. If the referencing rows cannot all be read, any referenced row
# counts. Constraints that were cloned for a partition are omitted.
CASCADING_FOREIGN_KEYS = f"""
    {_DELETED_RELATIONS}
    SELECT conname::text,
        CASE confdeltype WHEN 'c' THEN 'CASCADE' WHEN 'n' THEN 'SET NULL' ELSE 'SET DEFAULT' END,
        conrelid::regclass::text,
        'SELECT 1 FROM ' || confrelid::regclass::text || ' AS parent' || CASE
            WHEN has_table_privilege(conrelid, 'SELECT') AND NOT row_security_active(conrelid)
                AND (
                    SELECT has_schema_privilege(relnamespace, 'USAGE') FROM pg_class
                    WHERE oid = conrelid
                )
            THEN ' JOIN ' || conrelid::regclass::text || ' AS child ON ' || (
                SELECT string_agg(
                    'parent.' || quote_ident(parent.attname) || ' OPERATOR('
                        || oprnamespace::regnamespace::text || '.' || oprname
                        || ') child.' || quote_ident(child.attname),
                    ' AND '
                )
                FROM unnest(confkey, conkey, conpfeqop) AS pair (parent_key, child_key, operator_id)
                JOIN pg_attribute parent
                    ON parent.attrelid = confrelid AND parent.attnum = parent_key
                JOIN pg_attribute child ON child.attrelid = conrelid AND child.attnum = child_key
                JOIN pg_operator ON pg_operator.oid = operator_id
            )
            ELSE ''
        END || ' LIMIT 1'
    FROM pg_constraint c
    WHERE contype = 'f' AND confdeltype IN ('c', 'n', 'd')
        AND confrelid IN (TABLE deleted) AND conrelid NOT IN (TABLE deleted)
        AND NOT EXISTS (
            SELECT FROM pg_constraint original
            WHERE original.oid = c.conparentid AND original.confrelid IN (TABLE deleted)
        )
    ORDER BY conname
"""

# TimescaleDB implements its partitions as inheritance children.
INHERITANCE_CHILDREN = f"""
    {_DELETED_RELATIONS}
    SELECT inhrelid::regclass::text, inhparent::regclass::text
    FROM pg_inherits JOIN pg_class ON pg_class.oid = inhrelid
    WHERE inhparent IN (TABLE deleted) AND NOT relispartition
        AND relnamespace::regnamespace::text != '_timescaledb_internal'
    ORDER BY 1
"""
