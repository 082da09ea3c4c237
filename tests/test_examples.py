"""The examples, the built distribution, and a load of real files."""

import csv
import os
import shutil
import site
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from uv import find_uv_bin

from support.project_directory import REPOSITORY, get_corpus_path

GENERATED_FILES = shutil.ignore_patterns(".packtrain", "*.db", "out", "__pycache__", "*.tsv")
TABLES = ("dim_customer", "dim_product", "dim_date", "fact_sales", "sales_cube")


def test_warehouse_example_is_idempotent(project_directory):
    shutil.copytree(
        REPOSITORY / "examples/warehouse", project_directory / "w", ignore=GENERATED_FILES
    )
    assert project_directory.run_cli("validate", "w").stdout == "valid\n"
    results = []
    for _ in range(2):
        run = project_directory.run_cli("run", "w")
        assert run.returncode == 0, run.stdout
        tables = [
            project_directory.run_sql(f"SELECT * FROM {name}", database="w/warehouse.db")
            for name in TABLES
        ]
        results.append((tables, project_directory.read("w/out/unknown_customers.csv")))
    assert results[0] == results[1]

    files = sorted((project_directory / "w/data/sales").iterdir())
    sales = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    matched_sales = [row for row in sales if row["customer"] != "099"]
    (customers, _, _, facts, cube), rejects = results[0]
    assert (2, "002", "Harbour cafe", "NA") in customers
    assert (len(facts), len(rejects.splitlines()) - 1) == (
        len(matched_sales),
        len(sales) - len(matched_sales),
    )
    total = sum(int(row["qty"]) * Decimal(row["price"]) for row in matched_sales)
    assert sum(Decimal(str(row[-1])) for row in cube) == total


@pytest.fixture(scope="module")
def run_installed_cli(tmp_path_factory):
    """An environment with the built wheel and the sample plugin, which cannot see this checkout."""
    directory = tmp_path_factory.mktemp("installed")

    def run_uv(*arguments):
        subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], cwd=directory, check=True)

    run_uv("build", "--out-dir", directory, REPOSITORY)
    run_uv("venv", "--python", sys.executable, "env")
    (wheel,) = directory.glob("*.whl")
    run_uv("pip", "install", "--python", "env", "--no-deps", wheel, REPOSITORY / "examples/plugin")
    # Reuse this environment's dependencies. Its .pth files, which add the checkout, are not read.
    (packages,) = directory.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))

    def run_cli(*arguments):
        command = [directory / "env/bin/packtrain", *map(str, arguments)]
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True
        )

    return run_cli


def test_built_wheel_runs_a_new_project(run_installed_cli):
    assert run_installed_cli("init", "demo").returncode == 0
    run = run_installed_cli("run", "demo")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "cannot load" not in run_installed_cli("plugins").stdout


def test_third_party_plugin_adds_a_task_type_and_a_subscriber(run_installed_cli, project_directory):
    demo = shutil.copytree(
        REPOSITORY / "examples/plugin/demo", project_directory / "demo", ignore=GENERATED_FILES
    )
    assert "acme.greet" in run_installed_cli("plugins").stdout
    assert "acme.greet" in run_installed_cli("schema").stdout
    assert "nobody to greet" in run_installed_cli("validate", demo, "-p", "who= ").stdout
    assert "Hello, night shift!" in run_installed_cli("run", demo, "-p", "who=night shift").stdout
    assert project_directory.read("demo/timings.tsv").startswith("hello/greet\tsucceeded\t")

    (demo / "timings.tsv").unlink()
    project_directory.write("demo/project.yaml", "parameters: {who: world}")
    assert (run_installed_cli("run", demo).returncode, Path(demo, "timings.tsv").exists()) == (
        0,
        False,
    )


async def test_real_files_load_through_children(project_directory):
    project_directory.write(
        "countries.yaml",
        """
        tasks:
          copy:
            flow:
              source: {read: {file: {expr: '@sources + "/CrimeStat.Source.Countries/ISOcountries.csv"'}}}
              named: {derive: {code: "[alpha-2]", number: "[country-code]"}}
              save: {write: {connection: dw, table: country, columns: [name, code, number]}}
        """,
    )
    project_directory.write(
        "crimes.yaml",
        """
        parameters: {file: {type: string, required: true}}
        tasks:
          copy:
            flow:
              source:
                read:
                  file: {expr: "@file"}
                  columns: {Country: string, Year: int, Count: decimal, Rate: float}
              keyed:
                lookup: {connection: dw, table: country, keys: {Country: name}, columns: [id], on_miss: redirect}
              save: {write: {connection: dw, table: crime, columns: [id, Year, Count, Rate]}}
              unknown: {input: keyed.misses, write: {file: rejects.csv, mode: append}}
        """,
    )
    package = """
        connections: {dw: "sqlite:///dw.db"}
        variables: {sources: {expr: "@folder"}}
        parameters: {folder: ""}
        tasks:
          create:
            sql:
              connection: dw
              query: |
                CREATE TABLE country (id INTEGER PRIMARY KEY, name TEXT, code TEXT, number TEXT);
                CREATE TABLE crime (id INT REFERENCES country, year INT, count NUMERIC, rate REAL);
          countries: {after: [create], package: countries}
          each:
            after: [countries]
            foreach:
              files: {expr: '@sources + "/CrimeStat.Source.UNCrime/ConvertedToCSV/*.csv"'}
              as: path
              tasks:
                load: {package: {name: crimes, parameters: {file: {expr: "@path"}}}}
    """
    sources = get_corpus_path("AndreyQC__CrimeStat.SSIS/CrimeStat.Sources")
    await project_directory.expect_success(package, parameters={"folder": str(sources)})
    countries = {
        name: rest
        for name, *rest in project_directory.run_sql("SELECT name, code, number FROM country")
    }
    assert (len(countries), countries["Namibia"][0], countries["Afghanistan"][1]) == (
        249,
        "NA",
        "004",
    )
    assert project_directory.run_sql("SELECT count(*), min(year), max(year) FROM crime") == [
        (6919, 2003, 2016)
    ]
    assert project_directory.run_sql(
        "SELECT rate FROM crime WHERE count = 19491 AND year = 2003"
    ) == [(73,)]
    rejects = list(csv.DictReader(project_directory.read("rejects.csv").splitlines()))
    assert len(rejects) == 883
    assert all(2003 <= int(row["Year"]) <= 2016 for row in rejects)
