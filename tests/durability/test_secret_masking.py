"""Fragments of secrets, passwords in URLs, and the streams of a host application."""

import logging
import random
import string
import sys
import textwrap
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import Expr, Package, Runtime, Task
from packtrain_sql.odbc import Odbc
from packtrain_sql.postgres import Postgres

TOKEN = "tok-" + "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=120))
PARAMETERS = f"parameters: {{token: {{default: {TOKEN}, sensitive: true}}}}\n"


def find_fragments(text, length=8):
    windows = (TOKEN[start : start + length] for start in range(len(TOKEN) - length + 1))
    return [window for window in windows if window.lower() in text.lower()]


async def get_masked_message(runtime, message, **parameters):
    def raise_message(ctx):
        raise ValueError(message)

    package = Package(name="p", parameters=parameters, tasks={"t": Task(raise_message)})
    result = await runtime.run(package)
    return result.error.message.removeprefix("ValueError: ")


@given(start=st.integers(0, 110), length=st.integers(12, 124), convert=st.sampled_from("=ul"))
async def test_masking_covers_any_slice_in_any_case(runtime, start, length, convert):
    fragment = TOKEN[start : start + length]
    fragment = {"=": fragment, "u": fragment.upper(), "l": fragment.lower()}[convert]
    token = {"default": TOKEN, "sensitive": True}
    assert await get_masked_message(runtime, f"İ got <{fragment}>", token=token) == "İ got <***>"


@pytest.mark.parametrize(
    ("secret", "message", "expected"),
    [
        (TOKEN, f"got {TOKEN[:5]}... here", "got ***... here"),
        (TOKEN, f"got …{TOKEN[-4:]} here", "got …*** here"),
        ("a1b2c3d4e5f6g7h8i9j0", "key a1b2c\n3d4e5f6g7h\n8i9j0 end", "key ***\n***\n*** end"),
        ("password123", "password authentication failed", "password authentication failed"),
        ("password123", "got password...", "got ***..."),
    ],
)
async def test_masking_at_truncation_points(runtime, secret, message, expected):
    token = {"default": secret, "sensitive": True}
    assert await get_masked_message(runtime, message, token=token) == expected


async def test_masking_finds_each_of_many_secrets(runtime):
    secrets = {f"p{index}": f"{index:03}k" for index in range(100)}
    parameters = {name: {"default": value, "sensitive": True} for name, value in secrets.items()}
    assert await get_masked_message(runtime, "007k 100k 099k", **parameters) == "*** 100k ***"


async def test_masking_keeps_the_literal_parts_of_a_derived_value(runtime, tmp_path):
    query = Expr('"SELECT * FROM customer_orders WHERE k = \'" + UPPER(@token) + "\'"')
    package = Package(
        name="p",
        parameters={"token": {"default": TOKEN, "sensitive": True}},
        connections={"dw": f"sqlite:///{tmp_path}/dw.db"},
        tasks={"t": Task(sql={"connection": "dw", "query": query})},
    )
    assert "no such table: customer_orders" in (await runtime.run(package)).error.message


async def test_history_encrypts_a_variable_that_holds_a_truncated_secret(project_directory):
    command = {"command": ["sh", "-c", 'printf %.30s "$T"'], "env": {"T": Expr("@token")}}
    package = Package(
        name="p",
        parameters={"token": {"default": TOKEN, "sensitive": True}},
        variables={"output": ""},
        tasks={"t": Task(process=command | {"stdout": "output"})},
    )
    async with Runtime(state=project_directory / "state.db") as runtime:
        result = await runtime.run(package)
    assert result.variables["output"] == TOKEN[:30]
    assert find_fragments((project_directory / "state.db").read_text("latin-1")) == []


async def test_truncated_secret_is_masked_under_every_executor(
    project_directory, postgres, executor
):
    project_directory.write("in.csv", "id\n1\n")
    url = f"postgresql://postgres@127.0.0.1:{postgres.port}/{postgres.create_database()}"
    child = f"""
        max_errors: 0
        connections: {{dw: "{url}"}}
        variables: {{n: 0}}
        tasks:
          too_long:
            flow:
              src: {{read: in.csv}}
              add: {{derive: {{t: {{expr: "@token", type: string(50)}}}}}}
              out: {{write: a.csv}}
          convert:
            flow:
              src: {{read: in.csv}}
              add: {{derive: {{t: "@token"}}}}
              typed: {{convert: {{t: int}}}}
              out: {{write: b.csv}}
          into:
            sql:
              connection: dw
              query: "SELECT ?::text AS x"
              parameters: [{{expr: "@token"}}]
              into: {{n: x}}
          identifier:
            delay_validation: true
            sql: {{connection: dw, query: {{expr: '"SELECT " + RIGHT(@token, 99)'}}}}
          wrapped:
            process:
              command: [sh, -c, 'echo "$T" | fold -w 30; exit 1']
              env: {{T: {{expr: "@token"}}}}
    """
    project_directory.write("child.yaml", PARAMETERS + textwrap.dedent(child))
    await project_directory.run(
        f"tasks: {{call: {{package: {{name: child, executor: {executor}}}}}}}"
    )
    errors = {
        event.path.rpartition("/")[2]: event.error.message
        for event in project_directory.events
        if event.event == "task_finished" and event.error
    }
    for name in ("too_long", "convert", "into", "identifier", "wrapped"):
        assert name in errors
    assert find_fragments(str([event.as_dict() for event in project_directory.events])) == []


@pytest.mark.parametrize(
    ("url", "user", "password", "host"),
    [
        ("u:s3cret@db/dw?application_name=etl@prod", "u", "s3cret", "db"),
        ("u:pw@db:5432?application_name=etl@prod", "u", "pw", "db"),
        ("u:p@ss/w0rd@db/dw", "u", "p@ss/w0rd", "db"),
        ("u:p@ss/w0rd@db/dw?application_name=etl@prod", "u", "p@ss/w0rd", "db"),
        ("u:a@b?c=d@db/dw", "u", "a@b?c=d", "db"),
        ("u:[x]#1?@[::1]:5432/dw", "u", "[x]#1?", "::1"),
        ("u:12/34@db1:5432,db2:5433/dw", "u", "12/34", "db1,db2"),
        ("u@azure:s3cret@db/dw", "u@azure", "s3cret", "db"),
        ("u:s%40cret@db?sslrootcert=/home/a@b/root.crt", "u", "s@cret", "db"),
        ("db:5432/dw?application_name=etl@prod", None, None, "db"),
        ("u@db:5432/dw?application_name=etl@prod", "u", None, "db"),
    ],
)
async def test_url_password_is_the_same_for_connecting_and_masking(
    runtime, url, user, password, host
):
    url = f"postgresql://{url}"
    options = Postgres(url=url).get_libpq_options()
    assert (options.get("user"), options.get("password"), options["host"]) == (user, password, host)
    if password:
        assert await get_masked_message(runtime, f"<{password}>", url=url) == "<***>"


async def test_url_with_two_readings_has_both_masked(runtime):
    url = "postgresql://u:first@db/dw?application_name=etl@prod"
    message = "<first> <first@db/dw?application_name=etl> application_name"
    assert await get_masked_message(runtime, message, url=url) == "<***> <***> application_name"


async def test_url_passwords_are_found_inside_other_text(runtime):
    urls = '["ftp://u:first@a.example.com/in", "ftp://u:second@b.example.com/in"]'
    assert await get_masked_message(runtime, "<first> <second>", urls=urls) == "<***> <***>"


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_url_password_survives_percent_encoding(password):
    url = f"postgresql://u:{quote(password, safe='')}@db/dw?application_name=etl@prod"
    options = Postgres(url=url).get_libpq_options()
    assert (options["password"], options["application_name"]) == (password, "etl@prod")


def test_odbc_url_allows_an_at_sign_in_its_query():
    connection = Odbc(url="odbc://u:pw@warehouse?APP=etl@prod")
    assert connection.build_connection_string() == "DSN=warehouse;APP=etl@prod;UID=u;PWD=pw"


async def test_runtime_does_not_modify_host_streams_or_logging(runtime):
    def get_host_state():
        return sys.stdout, sys.stderr, list(logging.root.handlers), logging.getLogRecordFactory()

    states = []
    task = Task(lambda ctx: states.append(get_host_state()))
    parameters = {"token": {"default": TOKEN, "sensitive": True}}
    await runtime.run(Package(name="p", parameters=parameters, tasks={"t": task}))
    assert states == [get_host_state()]
