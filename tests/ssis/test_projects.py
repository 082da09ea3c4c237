"""Project files, configurations, secrets, and invalid files."""

import io
import json
import zipfile
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import DefinitionError, Runtime
from packtrain.loading.yaml_reader import read_yaml
from packtrain_ssis.migration.assessment import assess
from packtrain_ssis.migration.yaml_writer import dump_yaml
from support.dtsx import (
    SQL_SERVER,
    add_namespace,
    build_chain,
    build_configuration,
    build_configuration_file,
    build_constraint,
    build_container,
    build_database_manager,
    build_element,
    build_expression_task,
    build_file_enumerator,
    build_foreach,
    build_gated_task,
    build_handler,
    build_manager,
    build_note_task,
    build_package,
    build_package_task,
    build_parameter,
    build_process_task,
    build_project_parameters,
    build_script_task,
    build_sql_task,
    build_task,
    build_text_element,
    build_variable,
)  # fmt: skip

COLOUR = r"\Package.Variables[User::colour].Properties[Value]"


def build_colour_package(*configurations):
    return build_package(
        build_note_task("say", "User::colour"),
        variables={"colour": "grey"},
        configurations=configurations,
    )


def build_archive(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, member in members.items():
            zip_file.writestr(name, member)
    return content.getvalue()


def test_ispac_runs_with_its_parameters_and_connections(ssis):
    members = {
        "Daily%20Load.dtsx": build_package(build_package_task("call", "Child.dtsx"), managers=[]),
        "Child.dtsx": build_package(build_note_task("say", "$Project::site"), managers=[]),
        "Scripted.dtsx": build_package(build_script_task("unused")),
        "dw.conmgr": add_namespace(build_database_manager()),
        "Project.params": build_project_parameters(site="north"),
    }
    ssis.write("Sales.ispac", build_archive(members))
    process = ssis.run_cli("run", "Sales.ispac", "Daily Load", *ssis.options)
    assert process.returncode == 0, process.stdout + process.stderr
    assert ssis.notes == ["north"]


async def test_configuration_files_apply_in_order(ssis_project):
    ssis_project.write(
        "one.dtsConfig", build_configuration_file({COLOUR: "red", r"\Package\Gone.Disable": "1"})
    )
    ssis_project.write("two.dtsConfig", build_configuration_file({COLOUR: "blue"}))
    await ssis_project.expect_success(
        build_colour_package(
            *(build_configuration(1, rf"C:\{item}.dtsConfig") for item in ("one", "two", "none"))
        )
    )
    assert ssis_project.notes == ["blue"]
    assert ssis_project.is_converted or [
        "unknown task 'Gone'" in ssis_project.warnings[0],
        "none.dtsConfig" in ssis_project.warnings[1],
    ] == [True, True]


async def test_configurations_from_the_environment(ssis_project, monkeypatch):
    monkeypatch.setenv(
        "WHERE", str(ssis_project.write("one.dtsConfig", build_configuration_file({COLOUR: "red"})))
    )
    await ssis_project.expect_success(
        build_colour_package(
            build_configuration(5, "WHERE"), build_configuration(2, "COLOUR", COLOUR)
        )
    )
    monkeypatch.setenv("COLOUR", "green")
    await ssis_project.expect_success(
        build_colour_package(
            build_configuration(5, "WHERE"), build_configuration(2, "COLOUR", COLOUR)
        )
    )
    assert ssis_project.notes == ["red", "green"]


async def test_parent_variable_is_copied(ssis_project):
    ssis_project.write(
        "Child.dtsx", build_colour_package(build_configuration(None, "User::paint", COLOUR))
    )
    await ssis_project.expect_success(
        build_package(build_package_task("call", "Child.dtsx"), variables={"paint": "teal"})
    )
    assert ssis_project.notes == ["teal"]


async def test_configuration_table_sets_variables_and_connections(ssis_project):
    ssis_project.write("live.sql", "INSERT INTO notes VALUES ('live')")
    ssis_project.run_sql(
        'CREATE TABLE "SSIS Configurations" (ConfigurationFilter TEXT, PackagePath TEXT, ConfiguredValue TEXT)'
    )
    rows = {
        COLOUR: "red",
        r"\Package.Connections[file].Properties[ConnectionString]": r"C:\live.sql",
    }
    for row in rows.items():
        ssis_project.run_sql("INSERT INTO \"SSIS Configurations\" VALUES ('Load', ?, ?)", row)
    tasks = [
        build_note_task("say", "User::colour"),
        build_sql_task("run", "file", data={"SqlStmtSourceType": "FileConnection"}),
    ]
    table = build_configuration(7, '"dw";"[dbo].[SSIS Configurations]";"Load";')
    managers = [build_database_manager(), build_manager("file", "FILE", r"C:\test.sql")]
    await ssis_project.expect_success(
        build_package(
            *tasks,
            edges=build_chain("say", "run"),
            variables={"colour": ""},
            managers=managers,
            configurations=[table],
        )
    )
    assert ssis_project.notes == ["red", "live"]


async def test_encrypted_values_are_listed_and_required(ssis, monkeypatch):
    password = build_text_element("DTS:Password", "AQID", Name="Password", Sensitive=1, Encrypted=1)
    login = build_manager(
        "dw", "OLEDB", "Data Source=db.example.com;User ID=etl;Provider=SQLOLEDB.1;", password
    )
    tasks = build_package(
        build_note_task("say", "$Package::key"),
        managers=[login],
        parameters=[build_parameter("key", sensitive=True)],
    )
    assert "set SSIS_KEY" in await ssis.expect_failure(tasks)
    [assessment] = json.loads(ssis.run_cli("ssis", "assess", "Main.dtsx", "--json").stdout)
    assert (assessment["runnable"], assessment["supply"]) == (
        True,
        ["key (SSIS_KEY)", "CM.dw.Password (SSIS_CM_DW_PASSWORD)"],
    )
    monkeypatch.setenv("SSIS_KEY", "s3cret!")
    await ssis.expect_success(tasks)
    assert ssis.notes == ["s3cret!"]


def test_convert_writes_no_password(ssis):
    login = build_manager(
        "dw",
        "OLEDB",
        'Data Source=db.example.com;User ID=etl;Password="a;b-hidden";Provider=SQLOLEDB.1',
    )
    content = (
        ssis.convert(
            ssis.write("Main.dtsx", build_package(build_note_task("say"), managers=[login]))
        )
        / "packages/Main.yaml"
    ).read_text()
    assert "hidden" not in content
    assert "Data Source=db.example.com;User ID=etl;" in content
    assert "env: SSIS_CM_DW_PASSWORD" in content


async def test_connection_override_replaces_all_saved_settings(ssis):
    file = ssis.write(
        "Main.dtsx",
        build_package(
            build_task("look", "ScriptTask", "<ScriptProject/>"),
            build_note_task("say", Disabled="False"),
        ),
    )
    ssis.write("scripts.yaml", "Main/look: steps:look")
    ssis.write(
        "steps.py",
        "async def look(ctx):\n    raise SystemExit(repr(dict(await ctx.connection_settings('dw'))))",
    )
    override = {"dw": {"url": "mssql://test.example.com/dw", "delay_validation": True}}
    async with Runtime() as runtime:
        result = await runtime.run(file, connections=override, replace={"say": lambda ctx: None})
    assert "test.example.com" in result.error.message
    assert "db.example.com" not in result.error.message


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (build_package(version=3), "unsupported package format 3"),
        ('<EncryptedData xmlns="http://www.w3.org/2001/04/xmlenc#"/>', "encrypted package"),
        ("<html/>", "not an SSIS package"),
        (build_package(build_note_task("a"))[:-30], "broken XML"),
        ('<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;&b;">]><a>&c;</a>', "XML with a DOCTYPE"),
        ("<a>" * 100_000, "XML too large"),
        ("<a " + "=" * 2_000_001, "2,000,000 attributes"),
        (build_package(build_note_task("a", Colour="red")), "unknown attribute Executable.Colour"),
        (build_package(build_container("a", more=["<Extra/>"])), "unknown element Extra"),
        (
            build_package(build_note_task("a", TransactionOption=7)),
            "unsupported value of TransactionOption: '7'",
        ),
        (
            build_package(build_note_task("a", expressions={"ResultSetType": "2"})),
            "unsupported expression on ResultSetType",
        ),
        (
            build_package(build_note_task("a", data={"ResultType": "ResultSetType_XML"})),
            "ResultSetType_XML",
        ),
        (build_package(build_task("a", "WebServiceTask", "")), "unsupported task WebServiceTask"),
        (build_package(build_note_task("a", connection="gone")), "missing connection manager"),
        (
            build_package(
                build_note_task("a"),
                managers=[build_manager("dw", "OLEDB", "Provider=MSOLAP.5;Data Source=x")],
            ),
            "MSOLAP",
        ),
        (
            build_package(handlers=[build_handler("OnProgress", build_note_task("a"))]),
            "unsupported event handler OnProgress",
        ),
        (build_package(build_package_task("a", "Gone.dtsx")), "missing child package"),
        (build_package(build_foreach("a", "<FEESMO/>", [])), "unsupported enumerator"),
        (
            build_package(
                *map(build_note_task, "abc"),
                edges=[build_constraint("a", "c"), build_constraint("b", "c", LogicalAnd=None)],
            ),
            "mix AND and OR",
        ),
        (
            build_package(*map(build_note_task, "ab"), edges=build_chain("a", "b", "a")),
            "form a cycle",
        ),
        (
            build_package(
                build_note_task("a"), configurations=[build_configuration(3, "key", COLOUR)]
            ),
            "Windows registry",
        ),
    ],
    ids=lambda value: value[:30] if len(value) < 60 and "<" not in value else "",
)
async def test_blockers_name_cause_and_location(ssis, content, expected_error):
    with pytest.raises(DefinitionError, match=expected_error) as raised:
        await ssis.run(content)
    assert raised.value.problems[0].file == str(ssis / "Main.dtsx")
    assert raised.value.problems[0].line
    assert ssis.notes == []


def _build_archive_with_false_size():
    content = bytearray(build_archive({"A.dtsx": b" " * (70 << 20)}))
    for start, offset in ((0, 22), (content.rindex(b"PK\1\2"), 24)):
        content[start + offset : start + offset + 4] = (100).to_bytes(4, "little")
    return bytes(content)


def _build_archive_with_repeated_entry(times, size=0):
    """Its directory still claims to have one entry."""
    content = build_archive({"A.dtsx": ""})
    start, end = content.rindex(b"PK\1\2"), content.rindex(b"PK\5\6")
    entry, closing = bytearray(content[start:end]), bytearray(content[end:])
    entry[24:28] = size.to_bytes(4, "little")
    closing[12:16] = (len(entry) * times).to_bytes(4, "little")
    return content[:start] + entry * times + closing


@pytest.mark.parametrize(
    ("build", "expected_error"),
    [
        (lambda: b"PK not a zip", "damaged .ispac"),
        (lambda: build_archive({"../A.dtsx": build_package()}), "it may not hold"),
        (lambda: build_archive({"..%2FA.dtsx": build_package()}), "it may not hold"),
        (
            lambda: build_archive({"A.dtsx": build_package(), "a.DTSX": build_package()}),
            "it may not hold",
        ),
        (lambda: build_archive({"A.dtsx": b" " * (65 << 20)}), "the limit is 64 MB"),
        (lambda: build_archive({str(n): "" for n in range(10_001)}), "10,000 files"),
        (_build_archive_with_false_size, "damaged .ispac"),
        (partial(_build_archive_with_repeated_entry, 9, size=60 << 20), "512 MB unpacked"),
        (partial(_build_archive_with_repeated_entry, 8, size=64 << 20), "it may not hold 'A.dtsx'"),
        (partial(_build_archive_with_repeated_entry, 100_000), "10,000 files"),
    ],
)
async def test_malformed_archives_are_rejected(ssis, runtime, build, expected_error):
    with pytest.raises(DefinitionError, match=expected_error):
        await runtime.run(ssis.write("Bad.ispac", build()), "A")


async def test_duplicate_package_names_are_rejected(ssis, runtime):
    ssis.write("Load[1].dtsx", build_package())
    with pytest.raises(DefinitionError, match=r"two packages with one name: .* Load\[1\].dtsx"):
        await runtime.run(ssis.write("Load(1).dtsx", build_package()))


async def test_unknown_attribute_errors_are_limited_to_100(ssis):
    with pytest.raises(DefinitionError, match="unknown attribute") as raised:
        await ssis.run(build_package(build_note_task("a", **{f"x{n}": "" for n in range(1000)})))
    assert len(raised.value.problems) == 100


VARIED = build_package(
    build_foreach(
        "each",
        build_file_enumerator(r"C:\in"),
        ["User::file"],
        build_note_task("say", "User::file"),
        build_gated_task("b"),
        edges=build_chain("say", "b"),
    ),
    build_container(
        "for",
        build_expression_task("set", "@n = @n + 1"),
        kind="STOCK:FORLOOP",
        EvalExpression="@n < 2",
        AssignExpression="@n = 1",
    ),
    build_process_task("run", "tool.exe", "-v", {"TimeOut": 5}),
    build_package_task(
        "call", "Main.dtsx", bindings={"day": "User::file"}, Disabled="False", TransactionOption=2
    ),
    variables=[
        build_variable("file"),
        build_variable("n", 0),
        build_variable("at", "1/2/2027", data_type=7),
    ],
    parameters=[build_parameter("day")],
    handlers=[
        build_handler("OnError", build_note_task("oops"), variables={"System::Propagate": True})
    ],
    managers=[build_manager("dw", "OLEDB", SQL_SERVER, Retain="True")],
    configurations=[build_configuration(2, "PACKTRAIN_N", r"\Package.Variables[User::n].Value")],
    edges=[build_constraint("each", "for", EvalOp=3, Expression="@n == 0")],
)


@settings(max_examples=150)
@given(data=st.data())
async def test_mutated_package_is_assessed_without_a_crash(ssis, data):
    fragments = VARIED.split('"')
    mutations = st.sampled_from(
        ["", "-1", "9" * 30, "True", "x", "@[", "{0}", "a/b[c]", "User::n", "\\", "2", "&#10;"]
    )
    for _ in range(data.draw(st.integers(1, 3))):
        fragments[2 * data.draw(st.integers(1, len(fragments) // 2 - 1)) + 1] = data.draw(mutations)
    lines = '"'.join(fragments).splitlines()
    if data.draw(st.booleans()):
        del lines[data.draw(st.integers(0, len(lines) - 1))]
    file = ssis.write("Main.dtsx", "\n".join(lines).encode())
    [assessment] = [result async for result in assess([file], {})]
    messages = [blocker.problem.message for blocker in assessment.blockers]
    assert assessment.as_json()["runnable"] or all(messages)
    assert not any("Error: " in message for message in messages)


async def test_variable_with_invalid_namespace_is_blocker(ssis):
    task = build_expression_task("set", "@n = @n + 1")
    file = ssis.write("Main.dtsx", build_package(task, variables=[build_variable("@[::n", 0)]))
    [assessment] = [result async for result in assess([file], {})]
    assert [blocker.kind for blocker in assessment.blockers] == ["fault in an expression"]


@given(
    st.dictionaries(
        st.text(min_size=1),
        st.text() | st.text("1e5.-_ \n\t:#'\"") | st.lists(st.text(), max_size=2),
        min_size=1,
    )
)
def test_converted_text_reads_back_unchanged(content):
    assert read_yaml(dump_yaml({"tasks": content}).encode(), "file") == ({"tasks": content}, [])


def test_assess_ranks_blockers(ssis):
    ssis.write(
        "a/One.dtsx", build_package(build_script_task("s"), build_task("web", "WebServiceTask", ""))
    )
    ssis.write(
        "a/Two.dtsx",
        build_package(
            build_container("box", build_script_task("s")),
            handlers=[build_handler("OnError", build_note_task("n"))],
        ),
    )
    ssis.write("a/Top.dtsx", build_package(build_package_task("call", "Two.dtsx")))
    ssis.write(
        "b/Fine.dtsx",
        build_package(build_note_task("n"), build_script_task("off", Disabled="True")),
    )
    ssis.write("b/Old.dtsx", build_package(version=2))
    assessments = {
        item["path"]: item
        for item in json.loads(ssis.run_cli("ssis", "assess", "a", "b", "--json").stdout)
    }
    assert {
        path: (item["loaded"], item["runnable"], item["executables"])
        for path, item in assessments.items()
    } == {
        "a/One.dtsx": (True, False, 2),
        "a/Top.dtsx": (True, False, 1),
        "a/Two.dtsx": (True, False, 3),
        "b/Fine.dtsx": (True, True, 2),
        "b/Old.dtsx": (False, False, 0),
    }
    assert assessments["a/Top.dtsx"]["blockers"] == ["blocked child package: Two.dtsx"]
    expected_text = ssis.run_cli("ssis", "assess", ".").stdout
    assert (
        "1 of 5 packages will run\n\nblocks  alone  cause\n2       1      script\n" in expected_text
    )


def test_trial_accesses_only_its_database_and_mapped_directories(ssis):
    outside = ssis.write("outside/keep.txt", "kept")
    mail = build_element(
        "SendMailTaskData", SMTPServer="mail", From="a@example.com", To="b@example.com"
    )
    delete = build_element(
        "FileSystemData",
        TaskOperationType="DeleteFile",
        TaskSourcePath="User::file",
        TaskIsSourceVariable="True",
    )
    tasks = [
        build_note_task("first"),
        build_process_task("run", "touch", str(ssis / "touched")),
        build_task("send", "SendMailTask", mail),
        build_task("delete", "FileSystemTask", delete),
    ]
    managers = [
        build_database_manager(),
        build_manager("mail", "SMTP", "SmtpServer=mail.example.com;"),
    ]
    ssis.write(
        "p/Main.dtsx",
        build_package(
            *tasks,
            edges=build_chain("first", "run", "send", "delete"),
            managers=managers,
            variables={"file": r"C:\..\outside\keep.txt"},
        ),
    )
    (ssis / "mapped").mkdir()
    process = ssis.run_cli(
        "ssis", "try", "p/Main.dtsx", "--database", "dw.db", "--map-path", "C:=mapped"
    )
    assert process.returncode == 1
    for expected_text in ("no program is started", "no mail is sent", "outside the mapped folders"):
        assert expected_text in process.stdout
    assert ssis.notes == ["first"]
    assert outside.exists()
    assert not (ssis / "touched").exists()
    assert [file.name for file in (ssis / "p").iterdir()] == ["Main.dtsx"]


def test_trial_rejects_untranslatable_sql_before_running(ssis):
    ssis.write(
        "Main.dtsx",
        build_package(
            build_note_task("first"),
            build_sql_task("call", "EXEC etl.Load"),
            edges=build_chain("first", "call"),
        ),
    )
    process = ssis.run_cli("ssis", "try", "Main.dtsx", "--database", "dw.db")
    assert (process.returncode, ssis.notes) == (2, [])
    assert "EXEC etl.Load" in process.stderr


async def test_variable_from_the_environment_can_be_set_again(ssis_project, monkeypatch):
    monkeypatch.setenv("COLOUR", "green")
    tasks = [
        build_expression_task("add", '@colour = @colour + "er"'),
        build_note_task("say", "User::colour"),
    ]
    stored = [build_configuration(2, "COLOUR", COLOUR)]
    parts = {"edges": build_chain("add", "say"), "variables": {"colour": ""}}
    await ssis_project.expect_success(build_package(*tasks, configurations=stored, **parts))
    ssis_project.write("late.dtsConfig", build_configuration_file({COLOUR: "redd"}))
    stored.append(build_configuration(1, r"C:\late.dtsConfig"))
    await ssis_project.expect_success(build_package(*tasks, configurations=stored, **parts))
    assert ssis_project.notes == ["greener", "redder"]


async def test_configuration_may_list_every_property_but_sets_nothing_read_only(ssis):
    attributes = ("Name", "Description", "Namespace", "IncludeInDebugDump")
    values = {COLOUR.replace("[Value]", f"[{item}]"): "x" for item in attributes} | {COLOUR: "red"}
    values |= {
        rf"\Package.Connections[dw].Properties[{item}]": "1" for item in ("Name", "ProtectionLevel")
    }
    ssis.write("all.dtsConfig", build_configuration_file(values))
    variables = [build_variable("colour", "grey", ReadOnly="True")]
    stored = [build_configuration(1, r"C:\all.dtsConfig")]
    content = partial(
        build_package,
        build_note_task("say", "User::colour"),
        variables=variables,
        configurations=stored,
    )
    await ssis.expect_success(content())
    assert ssis.warnings == [f"bad property path: {COLOUR}: the variable is read-only"]
    await ssis.expect_success(content(SuppressConfigurationWarnings="True"))
    assert (ssis.notes, ssis.warnings) == (["grey", "grey"], [])


async def test_configuration_table_is_read_before_the_first_handler(ssis_project):
    stored = [build_configuration(7, "dw;c;f")]
    handlers = [build_handler("OnPreExecute", build_note_task("audit", "User::colour"))]
    content = build_package(
        build_note_task("work"),
        variables={"colour": "grey"},
        configurations=stored,
        handlers=handlers,
    )
    assert "no such table" in (await ssis_project.expect_failure(content)).replace(
        "there is no", "no such"
    )
    assert ssis_project.notes == []
    ssis_project.run_sql(
        "CREATE TABLE c (ConfigurationFilter TEXT, PackagePath TEXT, ConfiguredValue TEXT)"
    )
    ssis_project.run_sql("INSERT INTO c VALUES ('f', ?, 'red')", [COLOUR])
    await ssis_project.expect_success(content)
    assert ssis_project.notes == ["red", "red", "work"]
