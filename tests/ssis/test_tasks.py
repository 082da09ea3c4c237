import sys

import pytest

from packtrain import DefinitionError
from support.dtsx import (
    add_namespace,
    build_chain,
    build_constraint,
    build_container,
    build_database_manager,
    build_element,
    build_expression_task,
    build_file_enumerator,
    build_foreach,
    build_gated_task,
    build_manager,
    build_note_task,
    build_package,
    build_package_task,
    build_parameter,
    build_process_task,
    build_script_task,
    build_sql_task,
    build_task,
    build_text_element,
    build_variable,
    make_guid,
)  # fmt: skip
from support.servers import HOST, PASSWORD, USER, ftp_server, smtp_server


async def test_sql_binds_by_number_and_takes_the_first_row(ssis_project):
    first = build_sql_task(
        "read",
        "SELECT ? AS a, ? + 1 AS b UNION ALL SELECT 'z', 0",
        ["User::name", "User::n"],
        {"A": "User::copy", 1: "User::n"},
    )
    script = build_sql_task(
        "batches", "INSERT INTO notes VALUES ('x')\nGO\nINSERT INTO notes VALUES ('y')"
    )
    result = await ssis_project.expect_success(
        build_package(first, script, variables={"name": "it's", "copy": "", "n": 4})
    )
    assert (result.variables["copy"], result.variables["n"], ssis_project.notes) == (
        "it's",
        5,
        ["x", "y"],
    )


async def test_sql_from_a_variable_and_from_a_file(ssis_project):
    ssis_project.write("Load.sql", "INSERT INTO notes VALUES ('é')".encode("utf-8-sig"))
    tasks = [
        build_sql_task("one", "User::query", data={"SqlStmtSourceType": "Variable"}),
        build_sql_task("two", "script", data={"SqlStmtSourceType": "FileConnection"}),
    ]
    managers = [build_database_manager(), build_manager("script", "FILE", r"C:\load.SQL")]
    variables = {"query": "INSERT INTO notes VALUES ('v')"}
    await ssis_project.expect_success(
        build_package(
            *tasks, edges=build_chain("one", "two"), managers=managers, variables=variables
        )
    )
    assert ssis_project.notes == ["v", "é"]


def test_procedure_call_is_preserved_with_output_parameters(ssis):
    def build_binding(name, direction, variable):
        return build_element(
            "ParameterBinding",
            ParameterName=name,
            ParameterDirection=direction,
            DtsVariableName=variable,
        )

    bindings = [
        build_binding("@status", "ReturnValue", "User::n"),
        build_binding("day", "Input", "User::day"),
    ]
    data = build_element(
        "SqlTaskData",
        *bindings,
        Connection="dw",
        SqlStatementSource="etl.Load",
        IsStoredProc="True",
    )
    net = build_manager(
        "dw",
        "ADO.NET:System.Data.SqlClient.SqlConnection, System.Data",
        "Data Source=db.example.com;Integrated Security=True",
    )
    file = ssis.write(
        "Main.dtsx",
        build_package(
            build_task("call", "ExecuteSQLTask", data),
            managers=[net],
            variables={"n": 0, "day": ""},
        ),
    )
    content = (ssis.convert(file) / "packages" / "Main.yaml").read_text()
    assert "query: EXEC @status = etl.Load @day = @day" in content
    assert "'@status': {output: n}" in content
    assert "autocommit: true" in content


def build_file_system_task(operation, source, to=None, **more):
    data = build_element(
        "FileSystemData", TaskOperationType=operation, TaskSourcePath="User::source", TaskIsSourceVariable="True",
        TaskDestinationPath=to and "target", **more,
    )  # fmt: skip
    managers = [build_manager("target", "FILE", to, FileUsageType=2), build_database_manager()]
    return build_package(
        build_task("do", "FileSystemTask", data), variables={"source": source}, managers=managers
    )


@pytest.mark.parametrize(
    ("operation", "source", "to", "expected_files"),
    [
        (None, r"C:\Work\A.txt", r"C:\work\b.txt", ["a.txt", "b.txt", "sub/c.txt"]),
        ("MoveFile", r"C:\work\a.txt", r"C:\work\new", ["new/a.txt", "sub/c.txt"]),
        ("RenameFile", r"C:\work\a.txt", r"C:\work\sub\b.txt", ["sub/b.txt", "sub/c.txt"]),
        ("DeleteFile", r"C:\work\a.txt", None, ["sub/c.txt"]),
        ("CopyDirectory", r"C:\work\sub", "C:\\work\\new\\", ["a.txt", "new/c.txt", "sub/c.txt"]),
        ("DeleteDirectory", r"C:\work\sub", None, ["a.txt"]),
        ("DeleteDirectoryContent", r"C:\work", None, []),
    ],
)
async def test_file_system_operations(ssis, operation, source, to, expected_files):
    ssis.write("work/a.txt", "a")
    ssis.write("work/sub/c.txt", "c")
    await ssis.expect_success(build_file_system_task(operation, source, to))
    assert (
        sorted(str(path.relative_to(ssis / "work")) for path in (ssis / "work").rglob("*.txt"))
        == expected_files
    )


async def test_delete_file_does_not_delete_directory(ssis):
    stored_path = ssis.write("work/a.txt", "a")
    assert "it is not a file" in await ssis.expect_failure(
        build_file_system_task("DeleteFile", "C:\\work\\")
    )
    assert stored_path.exists()


async def test_unmapped_path_is_named_in_error(ssis):
    message = await ssis.expect_failure(
        build_file_system_task("CreateDirectory", r"\\files\share\new")
    )
    assert r"\\files\share\new is a Windows path" in message
    assert "--map-path" in message


async def test_longest_mapped_prefix_wins(ssis):
    mapped = {r"\\FILES\share": ssis / "short", "//files/share/deep/": ssis / "long"}
    await ssis.expect_success(
        build_file_system_task("CreateDirectory", r"\\files\Share\Deep\new"), map_paths=mapped
    )
    await ssis.expect_success(
        build_file_system_task("CreateDirectory", r"\\files\Share\Deeper"), map_paths=mapped
    )
    assert (ssis / "long/new").is_dir()
    assert (ssis / "short/Deeper").is_dir()


async def test_process_gets_windows_style_arguments(ssis_project):
    ssis_project.write("show.py", "import sys; print(sys.argv[1:], input()); sys.exit(3)")
    data = {
        "SuccessValue": 3,
        "StandardInputVariable": "User::given",
        "StandardOutputVariable": "User::said",
    }
    run = build_process_task("run", sys.executable, r'C:\show.py "a b" c\"d', data)
    result = await ssis_project.expect_success(
        build_package(run, variables={"given": "in\n", "said": ""})
    )
    assert result.variables["said"] == """['a b', 'c"d'] in"""


async def test_process_can_accept_any_exit_code(ssis):
    await ssis.expect_success(
        build_package(
            build_process_task(
                "run", "false.exe", data={"FailTaskIfReturnCodeIsNotSuccessValue": "False"}
            )
        )
    )
    assert "exit" in await ssis.expect_failure(
        build_package(build_process_task("run", "false.exe"))
    )


async def test_send_mail(ssis_project):
    ssis_project.write("a.txt", "one")
    ssis_project.write("b.txt", "two")
    data = build_element(
        "SendMailTaskData", SMTPServer=make_guid("mail"), From="etl@example.com", To="a@example.com; b@example.com",
        Priority="High", MessageSourceType="Variable", MessageSource="User::body",
    )  # fmt: skip
    expressions = {
        "Subject": '"Loaded " + @body',
        "CCLine": '""',
        "FileAttachments": r'"C:\\a.txt|C:\\b.txt"',
    }
    async with smtp_server() as mailbox:
        server = build_manager(
            "mail",
            "SMTP",
            f"SmtpServer={HOST}:{mailbox.port};UseWindowsAuthentication=False;EnableSsl=False;",
        )
        send = build_task("send", "SendMailTask", data, expressions=expressions)
        await ssis_project.expect_success(
            build_package(send, managers=[server], variables={"body": "42 rows"}), connections={}
        )
    [message] = mailbox.messages
    assert (message["Subject"], message["To"]) == ("Loaded 42 rows", "a@example.com, b@example.com")
    assert [part.get_filename() for part in message.iter_attachments()] == ["a.txt", "b.txt"]


async def test_ftp_takes_its_encrypted_password_from_the_environment(ssis_project, monkeypatch):
    ssis_project.write("far/out/a.csv", "a\n")

    def build_ftp_task(name, operation, local, remote, as_text=None):
        data = build_element(
            "FtpData", ConnectionName=make_guid("bank"), TaskOperationType=operation, TaskIsLocalPathVar="True",
            TaskLocalPath=local, TaskRemotePath=remote, TaskTransferAscii=as_text,
        )  # fmt: skip
        return build_task(name, "FtpTask", data)

    async with ftp_server(ssis_project / "far") as settings:
        password = build_text_element(
            "DTS:Property", "AQID", Name="ServerPassword", Sensitive=1, Encrypted=1
        )
        login = build_element(
            "DTS:FtpConnection",
            password,
            ServerName=HOST,
            ServerPort=settings["url"].rpartition(":")[2],
            ServerUserName=USER,
            TimeOut=30,
        )
        tasks = [
            build_ftp_task("get", "Receive", "User::folder", "/out/*.csv", "True"),
            build_ftp_task("put", None, "User::file", "/back"),
        ]
        variables = {"folder": r"C:\near", "file": r"C:\near\a.csv"}
        both = build_package(
            *tasks,
            edges=build_chain("get", "put"),
            managers=[build_manager("bank", "FTP", "", login)],
            variables=variables,
        )
        assert "set SSIS_CM_BANK_SERVERPASSWORD" in await ssis_project.expect_failure(
            both, connections={}
        )
        monkeypatch.setenv("SSIS_CM_BANK_SERVERPASSWORD", PASSWORD)
        await ssis_project.expect_success(both, connections={})
    assert (ssis_project / "far/back/a.csv").read_bytes() == b"a\r\n"


async def test_bulk_insert_fills_columns_by_position(ssis_project):
    ssis_project.run_sql("CREATE TABLE stock (code TEXT, qty INTEGER)")
    ssis_project.write("stock.txt", 'Item|Count\n007|2\n"x"|\n')
    data = build_element(
        "BulkInsertTaskData", SourceConnectionName=make_guid("file"), DestinationConnectionName=make_guid("dw"),
        DestinationTableName="[dbo].[stock]", FieldTerminator="Vertical Bar {|}", FirstRow=2,
    )  # fmt: skip
    managers = [build_database_manager(), build_manager("file", "FILE", r"C:\stock.txt")]
    await ssis_project.expect_success(
        build_package(build_task("load", "BulkInsertTask", data), managers=managers)
    )
    assert ssis_project.run_sql("SELECT * FROM stock") == [("007", 2), ('"x"', None)]


async def test_script_task_requires_replacement(ssis):
    tasks = build_package(
        build_note_task("first"),
        build_container("box", build_script_task("count")),
        edges=build_chain("first", "box"),
        variables={"n": 0},
    )
    with pytest.raises(DefinitionError, match="name a Python stand-in for 'Main/box/count'"):
        await ssis.run(tasks)
    assert ssis.notes == []
    ssis.write("scripts.yaml", "Main/box/count: steps:count\n")
    ssis.write("steps.py", "def count(ctx):\n    ctx.variables['n'] = 7\n")
    for ssis.is_converted in (False, True):
        assert (await ssis.expect_success(tasks)).variables["n"] == 7


async def test_script_stub_fails_until_implemented(ssis):
    ssis.is_converted = True
    assert "write the stand-in for Main/Count rows" in await ssis.expect_failure(
        build_package(build_script_task("Count rows"), variables={"n": 0})
    )
    assert "def main_count_rows(ctx):\n    # Main/Count rows\n    # Writes User::n." in ssis.read(
        "converted1/ssis_scripts.py"
    )


@pytest.mark.parametrize("out_of_process", [False, True])
async def test_child_gets_bindings_and_joins_the_transaction(ssis_project, out_of_process):
    ssis_project.write("dw.conmgr", add_namespace(build_database_manager()))
    child = build_package(
        build_note_task("say", "$Package::day"),
        build_expression_task("up", "@[User::n] = 5"),
        parameters=[build_parameter("day")],
        managers=[],
    )
    ssis_project.write("Child.dtsx", child)
    tasks = [
        build_package_task(
            "call", "child.DTSX", bindings={"day": "User::day"}, out_of_process=out_of_process
        ),
        build_gated_task("last"),
    ]
    await ssis_project.expect_failure(
        build_package(
            *tasks,
            edges=build_chain("call", "last"),
            variables={"day": "mon", "n": 0},
            managers=[],
            TransactionOption=2,
        )
    )
    assert ssis_project.notes == []
    ssis_project.open_gate()
    assert (await ssis_project.resume()).variables["n"] == 5
    assert ssis_project.notes == ["mon", "open"]


async def test_children_by_file_in_a_loop(ssis_project):
    for name in "ab":
        ssis_project.write(f"jobs/{name}.dtsx", build_package(build_note_task(name)))
    managers = [
        build_database_manager(),
        build_manager(
            "child", "FILE", r"C:\gone.dtsx", expressions={"ConnectionString": "@[User::file]"}
        ),
    ]
    loop = build_foreach(
        "each",
        build_file_enumerator(r"C:\jobs", "*.dtsx"),
        ["User::file"],
        build_package_task("call", connection="child"),
    )
    await ssis_project.expect_success(
        build_package(loop, managers=managers, variables={"file": ""})
    )
    assert ssis_project.notes == ["a", "b"]


async def test_child_in_msdb(ssis_project):
    ssis_project.run_sql(
        "CREATE TABLE sysssispackagefolders (folderid TEXT, parentfolderid TEXT, foldername TEXT)"
    )
    ssis_project.run_sql(
        "CREATE TABLE sysssispackages (name TEXT, folderid TEXT, packagedata BLOB)"
    )
    ssis_project.run_sql(
        "INSERT INTO sysssispackagefolders VALUES ('0', NULL, ''), ('1', '0', 'Nightly')"
    )
    ssis_project.run_sql(
        "INSERT INTO sysssispackages VALUES ('Load', '1', ?)",
        [build_package(build_note_task("stored")).encode()],
    )
    await ssis_project.expect_success(
        build_package(build_package_task("call", r"\nightly\Load", connection="dw"))
    )
    assert ssis_project.notes == ["stored"]
    assert "msdb has no package \\Gone" in await ssis_project.expect_failure(
        build_package(build_package_task("call", r"\Gone", connection="dw"))
    )


async def test_recursive_package_calls_dtexec_for_each_item(ssis_project):
    """Each recursion level has separate variables, so a parameter passes the remaining items."""
    ssis_project.write(
        "Worker.dtsx", build_package(build_note_task("work", "User::item"), variables={"item": ""})
    )
    options = f"--state {ssis_project / 'worker.db'}"
    arguments = (
        rf'"/F C:\\Worker.dtsx {options} /Set \\Package.Variables[User::item].Value;" + @item'
    )
    again = build_package_task("again", "Main.dtsx", bindings={"todo": "User::rest"})
    work = build_process_task(
        "work",
        r"C:\Program Files\Microsoft SQL Server\150\DTS\Binn\DTExec.exe",
        expressions={"Arguments": arguments},
    )
    both = build_container("both", again, work, expressions={"Disable": '@[$Package::todo] == ""'})
    tasks = [build_expression_task("pop", "@item = LEFT(@[$Package::todo], 1)"), both]
    variables = [
        build_variable("item"),
        build_variable("rest", expr="SUBSTRING(@[$Package::todo], 2, 9)"),
    ]
    top = build_package(
        *tasks,
        edges=[build_constraint("pop", "both")],
        variables=variables,
        parameters=[build_parameter("todo", "ab")],
        managers=[],
    )
    result = await ssis_project.expect_success(
        top, connections={"dw": ssis_project.url, "other": ssis_project.url}
    )
    assert sorted(ssis_project.notes) == ["a", "b"]
    assert result.variables["item"] == "a"


@pytest.mark.parametrize(
    "kind", ["System.Data.Odbc.OdbcConnection", "System.Data.OleDb.OleDbConnection"]
)
async def test_sql_parameters_are_named_only_for_sql_client(ssis, kind):
    net = build_manager("dw", f"ADO.NET:{kind}, System.Data", "Server=db.example.com")
    await ssis.expect_success(
        build_package(build_note_task("say", "User::v"), managers=[net], variables={"v": "x"})
    )
    assert ssis.notes == ["x"]


async def test_sql_on_a_workbook_drops_and_creates_a_sheet(ssis_project):
    import openpyxl

    source = r'Provider=Microsoft.ACE.OLEDB.12.0;Data Source=C:\out.xlsx;Extended Properties="EXCEL 12.0 XML;HDR=YES"'
    managers = [build_manager("book", "EXCEL", source)]
    for query, headers in (
        ("CREATE TABLE `Sales` (`Old` Long)\nGO\n", ["Old"]),
        (
            "DROP TABLE `Sales`\nGO\nCREATE TABLE `Sales` (\n`Net sum` Decimal(18,2),\n[Day] DateTime)",
            ["Net sum", "Day"],
        ),
    ):
        await ssis_project.expect_success(
            build_package(build_sql_task("make", query, connection="book"), managers=managers),
            connections={},
        )
        sheet = openpyxl.load_workbook(ssis_project / "out.xlsx")["Sales"]
        assert [cell.value for cell in sheet[1]] == headers
