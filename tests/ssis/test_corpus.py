"""Third-party projects. Expected row counts are derived from their inputs, not from SSIS runs."""

import shutil
from dataclasses import dataclass, field

import pytest

from packtrain_ssis.migration.assessment import assess
from packtrain_ssis.migration.conversion import convert
from packtrain_ssis.migration.trial_run import get_saved_tables
from packtrain_ssis.project import SsisProject
from support.project_directory import get_corpus_path

TRAINING = r"C:\Business\Lectures\Materials\Lecture Materials\Database Development and Reporting\SSIS Training\SSIS Training"
TELECOM_TABLES = """
CREATE TABLE dim_audit (id {key}, batch_id INT, package_name TEXT, file_name TEXT, rows_extracted INT,
    rows_inserted INT, rows_rejected INT, SuccessfulProcessingInd TEXT, updated_at TIMESTAMP);
INSERT INTO dim_audit (batch_id) VALUES (0);
CREATE TABLE dim_imsi_reference (id INT, imsi VARCHAR(9), subscriber_id INT);
CREATE TABLE fact_transaction (id {key}, transaction_id INT NOT NULL, imsi VARCHAR(9) NOT NULL, subscriber_id INT,
    tac VARCHAR(8) NOT NULL, snr VARCHAR(6) NOT NULL, imei VARCHAR(14), cell INT NOT NULL, lac INT NOT NULL,
    event_type VARCHAR(1), event_ts TIMESTAMP NOT NULL, audit_id INT)
"""


@dataclass
class Case:
    project: str
    package: str
    rows: dict
    mapping: str
    mapped_to: str = "."
    moves: dict = field(default_factory=dict)
    tables: str = ""
    files: dict = field(default_factory=dict)

    def set_up(self, project_directory):
        copy_directory = project_directory / "home"
        shutil.copytree(
            get_corpus_path(self.project), copy_directory, copy_function=shutil.copyfile
        )
        for path in (copy_directory, *copy_directory.rglob("*")):
            path.chmod(0o755)
        for source, target in self.moves.items():
            (copy_directory / source).rename(copy_directory / target)
        options = ["--map-path", f"{self.mapping}={copy_directory / self.mapped_to}"]
        return copy_directory / self.package, options


def create_crime_case(package, table, rows):
    share_path = r"\\DBHOST1\shared\CrimeStat.ETL.WorkFolder\DEV"
    return Case(
        "AndreyQC__CrimeStat.SSIS",
        package,
        {f"staging_{table}": rows},
        share_path,
        "CrimeStat.Sources",
    )


def create_training_case(package, rows, **more):
    return Case(
        "JonathanPollyn__SSIS-ETL-Packages",
        f"Introduction to SSIS/{package}",
        rows,
        TRAINING,
        **more,
    )


TELECOM = Case(
    "OmarAhmedWahby__Telecom-ETL-SSIS",
    "SSIS/Package.dtsx",
    {"fact_transaction": 831, "err_destination_output": 40, "err_source_output": 0, "dim_audit": 6},
    r"D:\Data_Boom\Data\ETL-Telecom-SSIS-master",
    tables=TELECOM_TABLES,
    files={"processed_files": 5},
)
CASES = [
    create_crime_case("Staging_Load_Countries.dtsx", "Country_untyped", 249),
    create_crime_case("Staging_Load_WorldBank.dtsx", "WorldBankPopulation_untyped", 264),
    create_crime_case("Staging_Load_UNCrime.dtsx", "UNCrime_untyped", 7_038),
    create_training_case(
        "My First SSIS Data Load.dtsx",
        {"airlines": 14},
        moves={"Destination/airlines.csv": "Data/airlines.csv"},
    ),
    create_training_case("Derived_Column_Transformation.dtsx", {"Product": 504}),
    create_training_case(
        "ForEachLoopCont.dtsx",
        {"ContainerTable": 580},
        moves={"Archive": "Sources"},
        files={"Archive": 2},
    ),
    TELECOM,
]


def get_redirection_options(package, url):
    managers = SsisProject(package.parent).translate(package.stem).diagnostics.managers.values()
    names = [manager.name for manager in managers if manager.kind == "OLEDB"]
    return ["--translate-sql", *(f"--connection={name}={url}" for name in names)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.package.rpartition("/")[2])
def test_project_loads_rows_in_trial_and_after_conversion(project_directory, case):
    def prepare(database):
        shutil.rmtree(project_directory / "home", ignore_errors=True)
        for statement in filter(None, case.tables.format(key="INTEGER PRIMARY KEY").split(";")):
            project_directory.run_sql(statement, database=database)
        return case.set_up(project_directory.path)

    def check(process, database):
        assert process.returncode == 0, process.stdout + process.stderr
        assert {
            name: project_directory.run_sql(f"SELECT count(*) FROM {name}", database=database)[0][0]
            for name in case.rows
        } == case.rows
        assert {
            name: len(list((project_directory / "home" / name).iterdir())) for name in case.files
        } == case.files

    package, mapping = prepare("trial.db")
    check(
        project_directory.run_cli("ssis", "try", package, "--database", "trial.db", *mapping),
        "trial.db",
    )
    package, mapping = prepare("yaml.db")
    for (table,) in project_directory.run_sql(
        "SELECT sql FROM sqlite_schema WHERE type = 'table'", database="trial.db"
    ):
        project_directory.run_sql(
            table.replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS"), database="yaml.db"
        )
    convert(SsisProject(package.parent), package.stem, project_directory / "yaml")
    check(
        project_directory.run_cli(
            "run",
            "yaml",
            *mapping,
            *get_redirection_options(package, f"sqlite:///{project_directory / 'yaml.db'}"),
        ),
        "yaml.db",
    )


def test_project_loads_postgresql(project_directory, postgres_database):
    package, mapping = TELECOM.set_up(project_directory.path)
    postgres_database.run_sql(TELECOM_TABLES.format(key="INT GENERATED ALWAYS AS IDENTITY"))
    for name, columns in get_saved_tables(SsisProject(package.parent), package.stem):
        column_list = ", ".join(f'"{column}" TEXT' for column in columns)
        postgres_database.run_sql(
            f"CREATE TABLE IF NOT EXISTS {name.rpartition('.')[2].strip('[]')} ({column_list})"
        )
    process = project_directory.run_cli(
        "run", package, *mapping, *get_redirection_options(package, postgres_database.url)
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert {
        name: postgres_database.run_sql(f"SELECT count(*) FROM {name}")[0][0]
        for name in TELECOM.rows
    } == TELECOM.rows


async def test_runnable_packages_are_valid_after_conversion(project_directory, runtime):
    assessments = [assessment async for assessment in assess([get_corpus_path("")], {})]
    runnable = [
        get_corpus_path(assessment.path) for assessment in assessments if not assessment.blockers
    ]
    assert (len(assessments), len(runnable)) == (120, 82)
    for number, project_path in enumerate(dict.fromkeys(file.parent for file in runnable)):
        convert(SsisProject(project_path), None, project := project_directory / str(number))
        for file in runnable:
            if file.parent == project_path:
                problems = await runtime.validate(project, file.stem, offline=True)
                assert [str(problem) for problem in problems if problem.severity == "error"] == []
