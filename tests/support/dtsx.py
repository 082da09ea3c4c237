"""Builders for the XML of SSIS packages, and a project directory that runs them on SQLite."""

import uuid
from xml.sax.saxutils import escape, quoteattr

lazy from click.testing import CliRunner

from packtrain import Runtime
from support.project_directory import ProjectDirectory
lazy from packtrain_ssis.commands import ssis

_NAMESPACES = 'xmlns:DTS="www.microsoft.com/SqlServer/Dts"'
_TYPES = {bool: 11, int: 3, str: 8, type(None): 13}
_NET_TYPES = {bool: 3, int: 9, str: 18}
SQL_SERVER = (
    "Data Source=db.example.com;Initial Catalog=dw;Provider=SQLNCLI11.1;Integrated Security=SSPI;"
)


def make_guid(name):
    return f"{{{str(uuid.uuid5(uuid.NAMESPACE_OID, name)).upper()}}}"


def build_element(tag, /, *children, **attributes):
    """Return the XML of the element `tag`. An attribute whose value is None is omitted."""
    prefix = "DTS:" if tag.startswith("DTS:") else ""
    xml = "".join(
        f" {prefix}{key}={quoteattr(str(value))}"
        for key, value in attributes.items()
        if value is not None
    )
    return f"<{tag}{xml}>\n{''.join(children)}</{tag}>" if children else f"<{tag}{xml}/>\n"


def build_text_element(tag, content, /, **attributes):
    """Return the XML of the element `tag` with the text `content`."""
    return build_element(tag, "\0", **attributes).replace("\n\0", escape(str(content)))


def _build_property_expressions(expressions):
    return [
        build_text_element("DTS:PropertyExpression", value, Name=name)
        for name, value in expressions.items()
    ]


def build_variable(name, value="", *, expr=None, data_type=None, **attributes):
    namespace, _, unqualified_name = name.rpartition("::")
    saved = value
    if isinstance(value, bool):
        saved = -1 if value else 0
    elif value is None:
        saved = ""
    return build_element(
        "DTS:Variable",
        build_text_element("DTS:VariableValue", saved, DataType=data_type or _TYPES[type(value)]),
        Namespace=namespace or "User",
        ObjectName=unqualified_name,
        DTSID=make_guid(name),
        EvaluateAsExpression=expr and "True",
        Expression=expr,
        **attributes,
    )


def build_parameter(name, value="", *, sensitive=False):
    saved = build_text_element(
        "DTS:Property", "AQID" if sensitive else value, Name="ParameterValue"
    )
    return build_element(
        "DTS:PackageParameter",
        saved,
        ObjectName=name,
        DataType=_TYPES[type(value)],
        Sensitive=sensitive or None,
    )


def build_manager(name, kind, connection_string, *children, expressions=(), **data):
    settings = build_element(
        "DTS:ConnectionManager", *children, ConnectionString=connection_string, **data
    )
    return build_element(
        "DTS:ConnectionManager",
        *_build_property_expressions(dict(expressions)),
        build_element("DTS:ObjectData", settings),
        ObjectName=name,
        DTSID=make_guid(name),
        CreationName=kind,
    )


def build_database_manager(name="dw", **more):
    return build_manager(name, "OLEDB", SQL_SERVER, **more)


def build_constraint(source, target, **attributes):
    return build_element(
        "DTS:PrecedenceConstraint", From=source, To=target, **{"LogicalAnd": "True", **attributes}
    )


def build_chain(*names):
    """Return a success constraint between each pair of consecutive task `names`."""
    return [build_constraint(*pair) for pair in zip(names, names[1:], strict=False)]  # noqa: RUF007


def _build_contents(
    tasks, variables=(), edges=(), handlers=(), expressions=(), more=(), **attributes
):
    """Return the child elements and the attributes of a package, container or handler."""
    if isinstance(variables, dict):
        variables = [build_variable(name, value) for name, value in variables.items()]
    children = [
        *_build_property_expressions(dict(expressions)),
        *more,
        build_element("DTS:Variables", *variables),
        build_element("DTS:Executables", *tasks) if tasks else "",
        build_element("DTS:PrecedenceConstraints", *edges) if edges else "",
        build_element("DTS:EventHandlers", *handlers) if handlers else "",
    ]
    return children, attributes


def build_container(name, *tasks, kind="STOCK:SEQUENCE", **parts):
    children, attributes = _build_contents(tasks, **parts)
    identity = {"refId": name, "ObjectName": name, "DTSID": make_guid(name), "CreationName": kind}
    return build_element("DTS:Executable", *children, **identity, **attributes)


def build_task(name, kind, data, **parts):
    return build_container(
        name, kind=f"Microsoft.{kind}", more=[build_element("DTS:ObjectData", data)], **parts
    )


def build_handler(event, *tasks, **parts):
    children, attributes = _build_contents(tasks, **parts)
    return build_element(
        "DTS:EventHandler", *children, EventName=event, CreationName=event, **attributes
    )


def build_foreach(name, data, mapped, *tasks, enumerator_expressions=(), **parts):
    enumerator = build_element(
        "DTS:ForEachEnumerator",
        *_build_property_expressions(dict(enumerator_expressions)),
        build_element("DTS:ObjectData", data),
    )
    mappings = [
        build_element("DTS:ForEachVariableMapping", VariableName=value, ValueIndex=index)
        for index, value in enumerate(mapped)
    ]
    more = [enumerator, build_element("DTS:ForEachVariableMappings", *mappings)]
    return build_container(name, *tasks, kind="STOCK:FOREACHLOOP", more=more, **parts)


def build_file_enumerator(directory, spec="*.*", name_format=0, recurse=0):
    attributes = {
        "Folder": directory,
        "FileSpec": spec,
        "FileNameRetrievalType": name_format,
        "Recurse": recurse,
    }
    return build_element(
        "ForEachFileEnumeratorProperties",
        *(build_element("FEFEProperty", **{key: value}) for key, value in attributes.items()),
    )


def build_sql_task(name, query, inputs=(), results=(), *, connection="dw", data=(), **parts):
    bindings = [
        build_element(
            "ParameterBinding",
            ParameterName=index,
            DtsVariableName=value,
            ParameterDirection="Input",
        )
        for index, value in enumerate(inputs)
    ]
    bindings += [
        build_element("ResultBinding", ResultName=key, DtsVariableName=value)
        for key, value in dict(results).items()
    ]
    settings = {"ResultType": "ResultSetType_SingleRow" if results else None, **dict(data)}
    xml = build_element(
        "SqlTaskData",
        *bindings,
        Connection=make_guid(connection),
        SqlStatementSource=query,
        **settings,
    )
    return build_task(name, "ExecuteSQLTask", xml, **parts)


def build_note_task(name, variable_name=None, **parts):
    """Return a task that inserts its `name`, or the value of `variable_name`, into `notes`."""
    if variable_name:
        return build_sql_task(
            name, "INSERT INTO dbo.notes (note) VALUES (?)", [variable_name], **parts
        )
    return build_sql_task(name, f"INSERT INTO dbo.notes (note) VALUES ('{name}')", **parts)


def build_gated_task(name, **parts):
    """Return a task that fails until `SsisDirectory.open_gate` inserts a row into `gate`."""
    return build_sql_task(
        name, "INSERT INTO dbo.notes (note) VALUES ((SELECT MAX(note) FROM dbo.gate))", **parts
    )


def build_expression_task(name, expression, **parts):
    return build_task(
        name, "ExpressionTask", build_element("ExpressionTask", Expression=expression), **parts
    )


def build_script_task(name, **parts):
    return build_task(
        name,
        "ScriptTask",
        build_element("ScriptProject", Language="CSharp", ReadWriteVariables="User::n"),
        **parts,
    )


def build_package_task(
    name, child=None, *, connection=None, bindings=(), out_of_process=False, **parts
):
    settings = [
        build_text_element("ExecuteOutOfProcess", out_of_process),
        build_text_element("Connection", make_guid(connection))
        if connection
        else build_text_element("UseProjectReference", True),
        build_text_element("PackageName", child) if child else "",
        *(
            build_element(
                "ParameterAssignment",
                build_text_element("ParameterName", key),
                build_text_element("BindedVariableOrParameterName", value),
            )
            for key, value in dict(bindings).items()
        ),
    ]
    return build_task(
        name, "ExecutePackageTask", build_element("ExecutePackageTask", *settings), **parts
    )


def build_process_task(name, program, arguments="", data=(), **parts):
    xml = build_element("ExecuteProcessData", Executable=program, Arguments=arguments, **dict(data))
    return build_task(name, "ExecuteProcess", xml, **parts)


def build_configuration(kind, source, target=None):
    return build_element(
        "DTS:Configuration",
        ObjectName="settings",
        ConfigurationType=kind,
        ConfigurationString=source,
        ConfigurationVariable=target,
    )


def build_configuration_file(values):
    entries = (
        build_element("Configuration", build_text_element("ConfiguredValue", value), Path=path)
        for path, value in values.items()
    )
    return build_element("DTSConfiguration", *entries)


def build_package(*tasks, managers=None, parameters=(), configurations=(), version=8, **parts):
    more = [
        build_text_element("DTS:Property", version, Name="PackageFormatVersion"),
        build_element(
            "DTS:ConnectionManagers",
            *([build_database_manager()] if managers is None else managers),
        ),
        build_element("DTS:PackageParameters", *parameters),
        build_element("DTS:Configurations", *configurations),
        *parts.pop("more", ()),
    ]
    children, attributes = _build_contents(
        tasks, more=more, EnableConfig=bool(configurations) or None, **parts
    )
    identity = {
        "refId": "Package",
        "DTSID": make_guid("Package"),
        "CreationName": "Microsoft.Package",
    }
    return add_namespace(build_element("DTS:Executable", *children, **identity, **attributes))


def add_namespace(root):
    tag, _, rest = root.partition(" ")
    return f'<?xml version="1.0"?>\n{tag} {_NAMESPACES} {rest}'


def build_project_parameters(**values):
    def build_declaration(name, value):
        attributes = {"Sensitive": 0, "Value": value, "DataType": _NET_TYPES[type(value)]}
        properties = (
            build_text_element("Property", content, Name=key) for key, content in attributes.items()
        )
        return build_element("Parameter", build_element("Properties", *properties), Name=name)

    return build_element("Parameters", *(build_declaration(*item) for item in values.items()))


class SsisDirectory(ProjectDirectory):
    """A project directory in which the connection manager `dw` is redirected to `dw.db`.

    If `is_converted` is true, `run` converts the package to YAML first.
    """

    is_converted = False

    def __init__(self, path):
        super().__init__(path)
        self.run_sql("CREATE TABLE notes (note TEXT NOT NULL)")
        self.run_sql("CREATE TABLE gate (note TEXT)")
        self.url = f"sqlite:///{path / 'dw.db'}"
        self.options = ["--connection", f"dw={self.url}", "--translate-sql"]
        self._conversions = 0

    def write(self, name, content):
        return super().write(name, content.encode() if str(content).startswith("<") else content)

    @property
    def notes(self):
        return [note for (note,) in self.run_sql("SELECT note FROM notes ORDER BY rowid")]

    def open_gate(self):
        self.run_sql("INSERT INTO gate VALUES ('open')")

    def convert(self, source, *options):

        self._conversions += 1
        target = self / f"converted{self._conversions}"
        result = CliRunner().invoke(
            ssis, ["convert", str(source), str(target), *options], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return target

    async def run(self, package, **request):
        target = self.write("Main.dtsx", package)
        mapped = {"C:\\": self.path, **request.pop("map_paths", {})}
        if self.is_converted:
            target = self.convert(target, "--map-path", f"C:\\={self.path}")
        connections = request.pop("connections", {"dw": self.url})
        async with Runtime(state=self / "state" / "state.db") as runtime:
            run = await runtime.start(
                target, connections=connections, translate_sql=True, map_paths=mapped, **request
            )
            self.events = [event async for event in run.events()]
            return await run.wait()

    async def resume(self):
        async with Runtime(state=self / "state" / "state.db") as runtime:
            return await runtime.resume()

    @property
    def warnings(self):
        passes = [event for event in self.events if event.event == "validation_finished"]
        return [problem.message for event in passes for problem in event.problems]
