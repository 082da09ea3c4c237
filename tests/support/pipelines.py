"""Builders for the XML of Data Flow tasks.

A column spec is `name type [sizes]`, as in `city wstr 20`. A `~` in the name is a space.
"""

from dataclasses import dataclass, field
from itertools import count
from xml.sax.saxutils import quoteattr

from packtrain_ssis.migration.assessment import assess
from support import dtsx
from support.dtsx import build_element, build_text_element

DISPOSITIONS = {"fail": "FailComponent", "redirect": "RedirectRow", "ignore": "IgnoreFailure"}
_ERROR_COLUMNS = [
    ("ErrorCode i4", {}, {"specialFlags": 1}),
    ("ErrorColumn i4", {}, {"specialFlags": 2}),
]


def parse_column_spec(spec):
    name, kind, *sizes = spec.split()
    keys = {
        "numeric": ("precision", "scale"),
        "dbTimeStamp2": ("scale",),
        "str": ("length", "codePage"),
    }
    size_attributes = dict(zip(keys.get(kind, ("length",)), sizes, strict=False))
    return {"name": name.replace("~", " "), "dataType": kind, **size_attributes}


def get_dispositions(error="fail", truncation="fail"):
    return {
        "errorRowDisposition": DISPOSITIONS[error],
        "truncationRowDisposition": DISPOSITIONS[truncation],
    }


def build_properties(values):
    formatted = {
        name: str(value).lower() if isinstance(value, bool) else value
        for name, value in values.items()
    }
    return build_element(
        "properties",
        *(
            build_text_element("property", value, name=name, dataType="System.String")
            for name, value in formatted.items()
        ),
    )


def escape_characters(source_text):
    return "".join(f"_x{ord(character):04X}_" for character in source_text)


def build_flat_file_manager(
    name, columns, *, delimiter=",", end="\r\n", quote="<none>", widths=None, unquoted=(), **data
):
    """The manager of `C:\\name`. A width of None is the ragged end of a row."""
    parts = []
    for index, column in enumerate(columns):
        width = widths and widths[index]
        if width:
            column_end = ""
        elif index == len(columns) - 1:
            column_end = end
        else:
            column_end = delimiter
        parts.append(
            build_element(
                "DTS:FlatFileColumn",
                ObjectName=parse_column_spec(f"{column} wstr")["name"],
                ColumnType=None if width else "Delimited",
                ColumnDelimiter=escape_characters(column_end),
                ColumnWidth=width,
                DataType=129,
                TextQualified=None if column in unquoted else "True",
            )
        )
    file_format = "Delimited"
    if widths:
        file_format = "FixedWidth" if widths[-1] else "RaggedRight"
    settings = {
        "Format": file_format,
        "CodePage": 1252,
        "ColumnNamesInFirstDataRow": "True",
        "RowDelimiter": "",
    }
    settings |= {
        "HeaderRowDelimiter": escape_characters("\r\n"),
        "TextQualifier": escape_characters(quote),
        **data,
    }
    return dtsx.build_manager(
        name, "FLATFILE", f"C:\\{name}", build_element("DTS:FlatFileColumns", *parts), **settings
    )


def build_excel_manager(name, header="YES", **more):
    source_text = f'Provider=Microsoft.ACE.OLEDB.12.0;Data Source=C:\\{name};Extended Properties="Excel 12.0 XML;HDR={header}";'
    return dtsx.build_manager(name, "EXCEL", source_text, **more)


def build_cache_manager(name, path="", **data):
    columns = [
        build_element("DTS:CacheColumn", ObjectName="id", DataType=3, IndexPosition=1),
        build_element("DTS:CacheColumn", ObjectName="label", DataType=130, Length=20),
    ]
    return dtsx.build_manager(
        name, "CACHE", path or None, build_element("DTS:CacheColumns", *columns), **data
    )


def build_reference_metadata(columns):
    type_attributes = (parse_column_spec(spec) for spec in columns)
    children = "".join(
        f'<referenceColumn name={quoteattr(value["name"])} dataType="DT_{value["dataType"].upper()}" length="{value.get("length", 0)}"/>'
        for value in type_attributes
    )
    return f"<referenceMetadata><referenceColumns>{children}</referenceColumns></referenceMetadata>"


@dataclass
class Output:
    """An output of a component. `output[name]` is the lineage reference of a column."""

    id: str
    lineages: dict
    """By name. Of two columns with one name, the earlier gets the suffix `'`."""
    specs: dict = field(default_factory=dict)

    def __getitem__(self, name):
        return f"#{{{self.lineages[name]}}}"


class Component:
    def __init__(self, flow, kind, name, settings, connection, attributes):
        self.flow = flow
        self.id = f"Package\\{flow.name}\\{name}"
        self.attributes = {
            "refId": self.id,
            "name": name,
            "componentClassID": flow.class_ids.get(kind, f"Microsoft.{kind}"),
            **attributes,
        }
        self.parts = [build_properties(settings)]
        if connection:
            identity = {"connectionManagerID": dtsx.make_guid(connection), "name": "Connection"}
            self.parts.append(build_element("connections", build_element("connection", **identity)))
        self.inputs = []
        self.outputs = []
        self.source = None

    def add_input(self, source, columns=(), externals=(), **attributes):
        """Add an input that is connected to the output `source`, and return this component.

        Each of `columns` is `(name, properties, attributes)`. The attribute `to` maps it to one of
        `externals`.
        """
        port_id = f"{self.id}.Inputs[{len(self.inputs)}]"
        children = []
        for name, settings, extra_attributes in columns:
            extra_attributes = dict(extra_attributes)
            external = (
                f"{port_id}.ExternalColumns[{extra_attributes.pop('to')}]"
                if "to" in extra_attributes
                else None
            )
            identity = {
                "refId": f"{port_id}.Columns[{name}]",
                "cachedName": name,
                "lineageId": source.lineages[name],
            }
            children.append(
                build_element(
                    "inputColumn",
                    build_properties(settings),
                    externalMetadataColumnId=external,
                    **identity,
                    **extra_attributes,
                )
            )
        children = (
            build_element("inputColumns", *children),
            self._build_external_columns(port_id, externals),
        )
        self.inputs.append(
            build_element(
                "input", *children, refId=port_id, name=f"Input {len(self.inputs)}", **attributes
            )
        )
        self.flow.paths.append(
            build_element(
                "path", refId=f"{port_id}.Path", name="Path", startId=source.id, endId=port_id
            )
        )
        self.source = source
        return self

    def add_output(
        self, name, columns=(), externals=(), *, settings=(), synchronous=False, **attributes
    ):
        """Add and return the output `name`. Each of `columns` is `(spec, properties,
        attributes)`.
        """
        port_id = f"{self.id}.Outputs[{name}]"
        output = Output(
            port_id,
            dict(self.source.lineages if synchronous else {}),
            dict(self.source.specs if synchronous else {}),
        )
        saved = {parse_column_spec(spec)["name"] for spec in externals}
        children = []
        for spec, column_settings, extra_attributes in columns:
            type_attributes = parse_column_spec(spec)
            column = type_attributes["name"]
            if column in output.lineages:
                output.lineages[f"{column}'"] = output.lineages[column]
                output.specs[f"{column}'"] = output.specs[column]
            lineage = output.lineages[column] = f"{port_id}.Columns[{column}]"
            output.specs[column] = spec
            external = f"{port_id}.ExternalColumns[{column}]" if column in saved else None
            identity = {
                "refId": lineage,
                "lineageId": lineage,
                "externalMetadataColumnId": external,
            }
            children.append(
                build_element(
                    "outputColumn",
                    build_properties(column_settings),
                    **type_attributes,
                    **identity,
                    **extra_attributes,
                )
            )
        children = (
            build_properties(dict(settings)),
            build_element("outputColumns", *children),
            self._build_external_columns(port_id, externals),
        )
        synchronous_input_id = f"{self.id}.Inputs[0]" if synchronous else None
        self.outputs.append(
            build_element(
                "output",
                *children,
                refId=port_id,
                name=name,
                synchronousInputId=synchronous_input_id,
                **attributes,
            )
        )
        return output

    def add_error_output(self, columns=()):
        extra_attributes = [(spec, {}, {}) for spec in columns]
        return self.add_output(
            "Errors",
            extra_attributes + _ERROR_COLUMNS,
            synchronous=bool(self.source),
            isErrorOut="true",
        )

    def get_lineage_id(self, name):
        """Return the lineage reference of the output column `name`, which need not exist yet."""
        return f"#{{{self.id}.Outputs[Output].Columns[{name}]}}"

    @staticmethod
    def _build_external_columns(port, specs):
        children = []
        for spec in specs:
            spec, settings = spec if isinstance(spec, tuple) else (spec, {})
            port_id = f"{port}.ExternalColumns[{parse_column_spec(spec)['name']}]"
            children.append(
                build_element(
                    "externalMetadataColumn",
                    build_properties(settings),
                    refId=port_id,
                    **parse_column_spec(spec),
                )
            )
        return build_element("externalMetadataColumns", *children, isUsed="True")

    def build_xml(self):
        ports = build_element("inputs", *self.inputs), build_element("outputs", *self.outputs)
        return build_element("component", *self.parts, *ports, **self.attributes)


class Pipeline:
    """Builds a Data Flow task.

    A method that adds a component returns its main output, and stores its error output in `errors`.
    """

    def __init__(self, name="Flow", class_ids=()):
        self.name = name
        self.class_ids = dict(class_ids)
        self.components = []
        self.paths = []
        self.managers = []
        self.errors = None
        self._numbers = count(1)

    def add(self, kind, settings=(), connection=None, name=None, **attributes):
        name = name or f"{kind} {next(self._numbers)}"
        self.components.append(Component(self, kind, name, dict(settings), connection, attributes))
        return self.components[-1]

    def build_task(self, **parts):
        children = build_element(
            "components", *(component.build_xml() for component in reversed(self.components))
        )
        return dtsx.build_task(
            self.name,
            "Pipeline",
            build_element("pipeline", children, build_element("paths", *self.paths), version=1),
            **parts,
        )

    def build_package(self, variables=(), expressions=(), **parts):
        variables = {"out": None, "other": None, "n": 0, **dict(variables)}
        managers = [dtsx.build_database_manager(), *self.managers]
        return dtsx.build_package(
            self.build_task(expressions=expressions),
            managers=managers,
            variables=variables,
            **parts,
        )

    def add_source(self, kind, columns, settings, connection="dw", dispositions=(), **attributes):
        """Add a source. `dispositions` has attributes by column name, or under `*` for all."""
        component = self.add(kind, settings, connection, **attributes)
        dispositions = dict(dispositions)
        children = [
            (spec, {}, dispositions.get(spec.split()[0], dispositions.get("*", get_dispositions())))
            for spec in columns
        ]
        output = component.add_output("Output", children, columns)
        self.errors = component.add_error_output(
            ["Line text"] if kind == "FlatFileSource" else columns
        )
        return output

    def add_flat_file_source(
        self,
        columns,
        *,
        file="in.csv",
        layout=None,
        nulls=False,
        dispositions=(),
        locale=None,
        **manager,
    ):
        self.managers.append(
            build_flat_file_manager(
                file, layout or [spec.split()[0] for spec in columns], **manager
            )
        )
        return self.add_source(
            "FlatFileSource", columns, {"RetainNulls": nulls}, file, dispositions, localeId=locale
        )

    def add_query_source(self, sql, columns, **more):
        return self.add_source("OLEDBSource", columns, {"AccessMode": 2, "SqlCommand": sql}, **more)

    def add_rows_source(self, columns, *rows, **more):
        """Add a source that produces `rows` in order."""
        names = [parse_column_spec(item)["name"] for item in columns]

        def format_literal(value):
            if value is None:
                return "NULL"
            if isinstance(value, str):
                return "N'{}'".format(value.replace("'", "''"))
            return value

        selects = (
            ", ".join(
                f"{format_literal(value)} AS [{name}]"
                for value, name in zip(row, names, strict=True)
            )
            for row in rows
        )
        return self.add_query_source(
            " UNION ALL ".join(f"SELECT {item}" for item in selects), columns, **more
        )

    def add_destination(
        self, kind, source, settings, connection="dw", columns=None, externals=None, error="fail"
    ):
        """Add a destination. `columns` maps each of its columns to an input column."""
        columns = columns or {name: name for name in source.lineages}
        externals = externals or [
            " ".join([to.replace(" ", "~"), *source.specs[input_name].split()[1:]])
            for to, input_name in columns.items()
        ]
        mapped = [(name, {}, {"to": to}) for to, name in columns.items()]
        component = self.add(kind, settings, connection).add_input(
            source, mapped, externals, **get_dispositions(error)
        )
        self.errors = component.add_error_output()
        return component

    def add_table_destination(self, source, table, mode=3, settings=(), **more):
        settings = {"AccessMode": mode, "OpenRowset": f"[dbo].[{table}]", **dict(settings)}
        self.add_destination("OLEDBDestination", source, settings, **more)

    def add_flat_file_destination(
        self, source, *, file="out.csv", layout=None, settings=(), columns=None, **manager
    ):
        self.managers.append(
            build_flat_file_manager(file, layout or list(columns or source.lineages), **manager)
        )
        self.add_destination("FlatFileDestination", source, dict(settings), file, columns)

    def add_recordset(self, source, *names, variable="out"):
        component = self.add("RecordsetDestination", {"VariableName": f"User::{variable}"})
        component.add_input(source, [(name, {}, {}) for name in names or source.lineages])

    def add_derived_column(self, source, added=(), replaced=(), **dispositions):
        """Add a Derived Column. The expressions in `added` and `replaced` use `{column}`."""
        changed = [
            (
                name,
                {"Expression": expression.format_map(source)},
                {"usageType": "readWrite", **get_dispositions(**dispositions)},
            )
            for name, expression in dict(replaced).items()
        ]
        new = [
            (spec, {"Expression": expression.format_map(source)}, get_dispositions(**dispositions))
            for spec, expression in dict(added).items()
        ]
        return self.add_transform_outputs(self.add("DerivedColumn").add_input(source, changed), new)

    def add_data_conversion(self, source, columns, locale=None, **dispositions):
        new = [
            (
                spec,
                {"SourceInputColumnLineageID": source[input_name]},
                get_dispositions(**dispositions),
            )
            for spec, input_name in columns.items()
        ]
        return self.add_transform_outputs(
            self.add("DataConvert", localeId=locale).add_input(source), new
        )

    def add_transform_outputs(self, component, columns=(), **attributes):
        output = component.add_output("Output", columns, synchronous=True, **attributes)
        self.errors = component.add_error_output()
        return output

    def add_lookup(self, source, keys, added, reference, connection="dw", error="fail", **settings):
        """Add a Lookup, and return its match and no-match outputs.

        `added` maps the spec of each new column to a column of `reference`.
        """
        settings = {
            "SqlCommand": "select * from [dbo].[ref]",
            "ReferenceMetadataXml": build_reference_metadata(reference),
            **settings,
        }
        joined = [
            (name, {"JoinToReferenceColumn": reference_name, "CopyFromReferenceColumn": ""}, {})
            for name, reference_name in keys.items()
        ]
        component = self.add("Lookup", settings, connection).add_input(source, joined)
        new = [
            (spec, {"CopyFromReferenceColumn": reference_name}, {})
            for spec, reference_name in added.items()
        ]
        matches = self.add_transform_outputs(component, new, **get_dispositions(error))
        return matches, component.add_output("No Match", synchronous=True)

    def add_conditional_split(self, source, *conditions, errors=()):
        """Add a Conditional Split. Return an output for each condition, then the default."""
        component = self.add("ConditionalSplit").add_input(source)
        outputs = {}
        for order, condition in reversed(list(enumerate(conditions))):
            settings = {"Expression": condition.format_map(source), "EvaluationOrder": order}
            dispositions = get_dispositions(errors[order] if errors else "fail")
            outputs[order] = component.add_output(
                f"Case {order}", settings=settings, synchronous=True, **dispositions
            )
        default_output = component.add_output(
            "Default", settings={"IsDefaultOut": True}, synchronous=True
        )
        self.errors = component.add_error_output()
        return *(outputs[order] for order in sorted(outputs)), default_output

    def add_multicast(self, source):
        component = self.add("Multicast").add_input(source)
        return [component.add_output(f"Output {number}", synchronous=True) for number in (1, 2)]

    def add_union(self, columns, *inputs, kind="UnionAll", keys=()):
        """Add a Union All. Each of `inputs` is `(output, {union column: input column})`."""
        component = self.add(kind)
        for source, mapped in inputs:
            children = [
                (column, {"OutputColumnLineageID": component.get_lineage_id(name)}, {})
                for name, column in mapped.items()
            ]
            component.add_input(source, children)
        return component.add_output(
            "Output",
            [
                (column, {}, {"sortKeyPosition": dict(keys).get(column.split()[0])})
                for column in columns
            ],
        )

    def add_sort(self, source, keys, flags=(), locale=None, **settings):
        ordered = [
            (
                name,
                {
                    "NewSortKeyPosition": keys.get(name, 0),
                    "NewComparisonFlags": dict(flags).get(name, 0),
                },
                {},
            )
            for name in source.lineages
        ]
        component = self.add("Sort", settings, localeId=locale).add_input(source, ordered)
        children = [
            (
                spec,
                {"SortColumnId": source[name]},
                {"sortKeyPosition": keys.get(name), "comparisonFlags": dict(flags).get(name)},
            )
            for name, spec in source.specs.items()
        ]
        return component.add_output("Output", children, isSorted="true")

    def add_command(self, source, sql, parameters, error="fail"):
        """Add an OLE DB Command. `parameters` maps input columns to their types."""
        externals = [
            (f"Param_{index} {kind}", {"DBParamInfoFlags": 65})
            for index, kind in enumerate(parameters.values())
        ]
        mapped = [(name, {}, {"to": f"Param_{index}"}) for index, name in enumerate(parameters)]
        component = self.add("OLEDBCommand", {"SqlCommand": sql}, "dw")
        return self.add_transform_outputs(
            component.add_input(source, mapped[::-1], externals, **get_dispositions(error))
        )


class RunnablePipeline(Pipeline):
    """A pipeline that runs in a package with the variables `out`, `other` and `n`."""

    def __init__(self, directory, name="Flow", class_ids=()):
        super().__init__(name, class_ids)
        self.directory = directory
        self.variables = {}

    async def run(self, last=None, *names, **parts):
        """Run the package. Return the rows of the output `last`, or those in `out`, as tuples."""
        if last:
            self.add_recordset(last, *names)
        self.variables = (
            await self.directory.expect_success(self.build_package(**parts))
        ).variables
        return self.get_rows("out")

    async def expect_failure(self, last=None, **parts):
        if last:
            self.add_recordset(last)
        return await self.directory.expect_failure(self.build_package(**parts))

    def get_rows(self, variable):
        return [tuple(row.values()) for row in self.variables[variable] or ()]

    async def find_blockers(self, **parts):
        file = self.directory.write("Main.dtsx", self.build_package(**parts))
        [assessment] = [result async for result in assess([file], {})]
        return [blocker.problem.message for blocker in assessment.blockers]
