"""Translated T-SQL returns, on SQLite and PostgreSQL, the results that SQL Server documents."""

from datetime import date, datetime, time
from decimal import Decimal as D  # noqa: N817
from uuid import UUID

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain_sql.errors import DatabaseError, MissingTableError, RejectedRowError
from packtrain_ssis.tsql.execution.connections import TranslatedPostgres, TranslatedSqlite

SAMPLE_TABLES_SCRIPT = """
    CREATE TABLE dbo.Person (
        Id INT IDENTITY(1,1) NOT NULL, Name NVARCHAR(20), City VARCHAR(10), Pay DECIMAL(10,2),
        Born DATE, Active BIT NOT NULL DEFAULT ((1)),
        CONSTRAINT [PK_Person] PRIMARY KEY CLUSTERED ([Id] ASC) WITH (PAD_INDEX = OFF) ON [PRIMARY]
    ) ON [PRIMARY]
    CREATE TABLE geo.City (Name CHAR(8) PRIMARY KEY, Size INT)
    INSERT person VALUES ('ann', 'Oslo', 10, '19800229', 1), ('Bob', 'OSLO ', 20.25, NULL, 0),
        (N'Émile', N'Åre', NULL, '2001-12-31', 1), ('Zoe', NULL, 0.1, '1/2/2003', 'true')
    INSERT INTO [Geo].[CITY] VALUES ('oslo', 7), ('åre', 1), ('Rome', 9)
"""


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return request.getfixturevalue(f"{request.param}_database")


@pytest.fixture
async def session(database, tmp_path):
    connection_class = TranslatedSqlite if database.kind == "sqlite" else TranslatedPostgres
    session = await connection_class(url=f"tsql+{database.url}").open(tmp_path)
    yield session
    await session.close()


@pytest.fixture
async def sample_session(session):
    await session.execute(SAMPLE_TABLES_SCRIPT)
    return session


async def get_rows_or_error(session, sql, parameters=()):
    try:
        return (await session.execute(sql, parameters)).values
    except RejectedRowError:
        return "error"
    except DatabaseError as error:
        return str(error)


async def assert_rows(session, cases):
    """Run the scripts of `cases` in order. Comparing reprs also checks types and decimal scales."""
    mismatches = {
        sql: actual
        for sql, rows in cases.items()
        if repr(actual := await get_rows_or_error(session, sql)) != repr(rows)
    }
    assert not mismatches, "\n".join(
        f"{sql}\n    returned {actual!r}" for sql, actual in mismatches.items()
    )


async def assert_values(session, cases):
    """Select parameter_rows expression of `cases`. An expected value of `...` means a row error."""
    await assert_rows(
        session,
        {f"SELECT {sql}": "error" if value is ... else [(value,)] for sql, value in cases.items()},
    )


async def test_numeric_operators_and_functions(session):
    await assert_values(
        session,
        {
            "7 / 2": 3,
            "-7 / 2": -3,
            "-7 % 3": -1,
            "1 + 5 % 3 * 2": 5,
            "2 - - 1": 3,
            "1 / 0": ...,
            "1.0 % 0": ...,
            "7 / 2.0": D("3.500000"),
            "2.0 / 3": D("0.666666"),
            "0.1 + 0.2": D("0.3"),
            "1.10 * 1.1": D("1.210"),
            "7.5 % 2": D("1.5"),
            "CAST(10 AS DECIMAL(5,2)) / 4": D("2.500000"),
            "CAST(2 AS MONEY) / 3": D("0.6666"),
            "CAST(7 AS FLOAT) / 2": 3.5,
            "1e2 / 8": 12.5,
            "1 + '2'": 3,
            "1 + NULL": None,
            "3000000000 / 7": D("428571428.571428"),
            "ROUND(9.5, 0)": ...,
            "ROUND(12.345, 2)": D("12.350"),
            "ROUND(-12.5, 0)": D("-13.0"),
            "ROUND(12.349, 2, 1)": D("12.340"),
            "ROUND(1250, -2)": 1300,
            "ROUND(1.26e0, 1)": 1.3,
            "FLOOR(-1.5)": D("-2"),
            "CEILING(1.2e0)": 2.0,
            "ABS(-1.50)": D("1.50"),
            "POWER(2, 10)": 1024,
            "POWER(2, -1)": 0,
            "SQRT(16)": 4.0,
            "ISNUMERIC('-1,200.5') + ISNUMERIC('$') + ISNUMERIC('1e3') + ISNUMERIC(1)": 4,
            "ISNUMERIC('') + ISNUMERIC(NULL) + ISNUMERIC('1 2') + ISNUMERIC('e')": 0,
        },
    )


async def test_text_operators_and_functions(session):
    await assert_values(
        session,
        {
            "'1' + N'2' + 'it''s ? :a'": "12it's ? :a",
            "'a' + NULL": None,
            r"'c:\new' + CHAR(13) + NCHAR(382) + CHAR(128)": "c:\\new\rž€",
            "CONCAT('a', NULL, 1, 1.50)": "a11.50",
            "CONCAT_WS(', ', NULL, 'a', NULL, '')": "a, ",
            "LEN(' ab  ')": 3,
            "LEN(123)": 3,
            "UPPER(N'žaß')": "ŽAß",
            "LOWER(N'ŽA')": "ža",
            "LTRIM(' a ') + RTRIM(' b ') + TRIM(' c ')": "a  bc",
            "LEFT('abc', 2) + RIGHT('abc', 0) + RIGHT('000' + CAST(7 AS VARCHAR), 3)": "ab007",
            "LEFT('abc', -1)": ...,
            "SUBSTRING('abcdef', 0, 3) + SUBSTRING('abcdef', 5, 9)": "abef",
            "SUBSTRING('abc', -5, 2)": "",
            "CHARINDEX('B', 'abab')": 2,
            "CHARINDEX('b', 'abab', 3)": 4,
            "CHARINDEX('x', 'a') + CHARINDEX('', 'a')": 0,
            "CHARINDEX('a', NULL)": None,
            r"REPLACE('a.A.', 'a.', '\1')": r"\1\1",
            "REPLACE('a b', ' ', '') + REPLACE('c', '', 'x')": "abc",
            "REPLICATE('ab', 2) + SPACE(1) + REVERSE('xy')": "abab yx",
            "REPLICATE('a', -1)": None,
            "STUFF('abcdef', 2, 3, 'X')": "aXef",
            "STUFF('a', 2, 1, 'X')": None,
            "ISNULL(CAST(NULL AS VARCHAR(2)), 'unknown')": "un",
            "COALESCE(CAST(NULL AS VARCHAR(2)), 'unknown')": "unknown",
            "ISNULL(CAST(NULL AS INT), 1.9)": 1,
            "ISNULL(UPPER(CAST(NULL AS VARCHAR(2))), 'unknown')": "un",
            "ISNULL(NULL, 'a')": "a",
            "COALESCE(NULL, 1, 2.5)": D("1.0"),
            "NULLIF('a ', 'A')": None,
            "NULLIF(' ', '')": None,
            "NULLIF(1, 2)": 1,
            "CASE 'a' WHEN 'b' THEN 1 WHEN 'A' THEN 2 END": 2,
            "'a' COLLATE Latin1_General_CI_AS": "a",
            " + ".join(["'a'"] * 300): "a" * 300,
            "REPLACE(" * 15 + "'a'" + ", 'a', 'b')" * 15: "b",
        },
    )


async def test_conditions_follow_sql_server_comparison_rules(session):
    true_conditions = [
        "'a' = 'A  '", "N'É' = N'é'", "N'é' <> 'e'", "'a' < 'B'", "N'é' < 'f'", "'_' < '1'",
        "'10' > 9", "1.0 = 1", "'b' IN ('A', 'B')", "1 IN ('1', 2)", "'b' BETWEEN 'A' AND 'C'",
        "'Abc ' LIKE 'a_C'", "'a.c' LIKE '%[.]%'", "'a1' LIKE '[a-c][^a-z]'", "'a' NOT LIKE 'a '",
        "'a+(b' LIKE 'a+(%'", r"'a\b' LIKE '%\%'", "'5%' LIKE '5!%' ESCAPE '!'", "12 LIKE '1%'",
        "'55' NOT LIKE '5!%' ESCAPE '!'", "'a_' LIKE '%[_]'", "'[a' LIKE '[[]%'",
        "'x' IN (SELECT 'X')", "NULL IS NULL", "NOT 1 = 2 AND (1 != 1 OR 1 IS NOT NULL)",
        "CAST('20200101' AS DATE) = CAST('2020-01-01 00:00' AS DATETIME)", "EXISTS (SELECT 1)",
        "GETDATE() > '2020-1-1'", "DATEDIFF(day, SYSUTCDATETIME(), GETUTCDATE()) = 0",
        "CURRENT_TIMESTAMP >= CAST(SYSDATETIME() AS DATE)", "NEWID() <> NEWID()",
    ]  # fmt: skip
    other_conditions = ["NULL = NULL", "1 NOT IN (2, NULL)", "' a' = 'a'", "'abc' LIKE 'a.c'"]
    await assert_values(
        session,
        {
            f"IIF({condition}, 1, 0)": int(condition in true_conditions)
            for condition in true_conditions + other_conditions
        },
    )


GUID = "6f9619ff-8b86-d011-b42d-00c04fc964ff"
CONVERSIONS = {
    ("1.9", "INT"): 1,
    ("-1.9e0", "BIGINT"): -1,
    ("CAST(1.5 AS MONEY)", "INT"): 2,
    ("' 12 '", "INT"): 12,
    ("''", "INT"): 0,
    ("'1.5'", "INT"): ...,
    ("'12x'", "INT"): ...,
    ("256", "TINYINT"): ...,
    ("'99999'", "SMALLINT"): ...,
    ("'1.005'", "DECIMAL(5,2)"): D("1.01"),
    ("''", "DECIMAL(5,2)"): ...,
    ("1000", "NUMERIC(5,2)"): ...,
    ("1.5", "DECIMAL"): D("2"),
    ("'$1,000.5'", "MONEY"): D("1000.5000"),
    ("'1E3'", "FLOAT"): 1000.0,
    ("'False'", "BIT"): False,
    ("0.2", "BIT"): True,
    ("CAST(1 AS BIT)", "VARCHAR"): "1",
    ("1.50", "VARCHAR(9)"): "1.50",
    ("CAST(1.005 AS MONEY)", "VARCHAR(9)"): "1.01",
    ("0.1e0", "VARCHAR"): "0.1",
    ("123456.7e0", "VARCHAR"): "123457",
    ("-1200000e0", "VARCHAR"): "-1.2e+006",
    ("'17521231'", "DATETIME"): ...,
    ("12345", "NVARCHAR(3)"): ...,
    ("'abcdef'", "VARCHAR(3)"): "abc",
    ("'a'", "NCHAR(3)"): "a  ",
    (f"'{'a' * 40}'", "VARCHAR"): "a" * 30,
    ("'20240229'", "DATE"): date(2024, 2, 29),
    ("'20230229'", "DATE"): ...,
    ("'1900-02-29'", "DATE"): ...,
    ("'490102'", "DATE"): date(2049, 1, 2),
    ("'1/2/50'", "DATE"): date(1950, 1, 2),
    ("'13/2/2020'", "DATE"): ...,
    ("'2020/1/2 23:00'", "DATE"): date(2020, 1, 2),
    ("'02-Mar-21'", "DATE"): date(2021, 3, 2),
    ("'soon'", "DATE"): ...,
    ("''", "DATE"): date(1900, 1, 1),
    ("'March  2, 2021 1:05PM'", "DATETIME"): datetime(2021, 3, 2, 13, 5),
    ("'2020-01-02T03:04:05.005'", "DATETIME"): datetime(2020, 1, 2, 3, 4, 5, 7000),
    ("'2020-12-31 23:59:59.999'", "DATETIME"): datetime(2021, 1, 1),
    ("'2020-01-02 03:04:05.678'", "DATETIME2(1)"): datetime(2020, 1, 2, 3, 4, 5, 700000),
    ("'2020-01-02 03:04:31'", "SMALLDATETIME"): datetime(2020, 1, 2, 3, 5),
    ("'12:30 AM'", "TIME"): time(0, 30),
    ("1.5", "DATETIME"): datetime(1900, 1, 2, 12),
    ("CAST('19000102 18:00' AS DATETIME)", "INT"): 2,
    ("CAST('19000102 18:00' AS DATETIME)", "FLOAT"): 1.75,
    ("CAST('20200102 03:04' AS DATETIME)", "VARCHAR"): "Jan  2 2020  3:04AM",
    ("CAST('20200102 03:04' AS DATETIME2)", "VARCHAR"): "2020-01-02 03:04:00.0000000",
    ("CAST('20200102' AS DATE)", "VARCHAR"): "2020-01-02",
    ("CAST('03:04' AS TIME(0))", "VARCHAR"): "03:04:00",
    (f"'{{{GUID.upper()}}}'", "UNIQUEIDENTIFIER"): UUID(GUID),
    (f"CAST('{GUID}' AS UNIQUEIDENTIFIER)", "VARCHAR(36)"): GUID.upper(),
    ("0x0A0", "VARBINARY(9)"): b"\0\xa0",
}


async def test_conversions_of_constants_and_of_columns(session):
    cases = {}
    for (value, target), converted in CONVERSIONS.items():
        cases[f"CAST({value} AS {target})"] = converted
        cases[f"CONVERT({target}, v) FROM (SELECT {value} AS v) AS t"] = converted
        try_cast_result = None if converted is ... else converted
        cases[f"TRY_CAST(v AS {target}) FROM (SELECT {value} AS v) AS t"] = try_cast_result
    await assert_values(session, cases)


async def test_date_functions_and_styles(session):
    timestamp = "CAST('2024-01-31 15:04:05.120' AS DATETIME)"
    day = "CAST('20240131' AS DATE)"
    styles = {
        0: "Jan 31 2024  3:04PM", 1: "01/31/24", 12: "240131", 23: "2024-01-31", 101: "01/31/2024",
        102: "2024.01.31", 103: "31/01/2024", 104: "31.01.2024", 105: "31-01-2024",
        106: "31 Jan 2024", 107: "Jan 31, 2024", 108: "15:04:05", 110: "01-31-2024",
        111: "2024/01/31", 112: "20240131", 120: "2024-01-31 15:04:05",
        121: "2024-01-31 15:04:05.120", 126: "2024-01-31T15:04:05.120",
        2: "24.01.31", 3: "31/01/24", 4: "31.01.24", 5: "31-01-24", 6: "31 Jan 24", 7: "Jan 31, 24",
        10: "01-31-24", 11: "24/01/31",
    }  # fmt: skip
    styles |= {
        alias: styles[style]
        for alias, style in {100: 0, 8: 108, 24: 108, 20: 120, 21: 121, 25: 121}.items()
    }
    parts = {
        "yy": 2024, "qq": 1, "month": 1, "dy": 31, "d": 31, "wk": 5, "isowk": 5, "dw": 4, "hh": 15,
        "n": 4, "ss": 5, "ms": 120,
    }  # fmt: skip
    crossed = {"year": 1, "q": 1, "mm": 1, "day": 1, "week": 1, "hh": 1, "mi": 1, "s": 1, "ms": 100}
    await assert_values(
        session,
        {
            **{
                f"CONVERT(VARCHAR(30), (SELECT {timestamp}), {n})": text
                for n, text in styles.items()
            },
            **{f"DATEPART({unit}, {timestamp})": number for unit, number in parts.items()},
            **{
                f"DATEDIFF({unit}, '2022-12-31 23:59:59.9', '20230101')": number
                for unit, number in crossed.items()
            },
            "CONVERT(VARCHAR(30), (SELECT CAST(0 AS DATETIME)), 126)": "1900-01-01T00:00:00",
            f"CONVERT(VARCHAR(30), (SELECT {day}), 120)": "2024-01-31",
            f"CONVERT(INT, CONVERT(CHAR(8), {timestamp}, 112))": 20240131,
            "TRY_CONVERT(DATE, (SELECT '02/03/2021'), 103)": date(2021, 3, 2),
            f"YEAR({day}) * 10000 + MONTH({day}) * 100 + DAY('20240131')": 20240131,
            "DATEPART(week, '20230101') * 100 + DATEPART(week, '20221231')": 153,
            f"DATEADD(month, 1, {day})": date(2024, 2, 29),
            f"DATEADD(yy, -1.9, {timestamp})": datetime(2023, 1, 31, 15, 4, 5, 120000),
            "DATEADD(hour, 25, '20240131')": datetime(2024, 2, 1, 1),
            "DATEADD(ms, -3, '20240201')": datetime(2024, 1, 31, 23, 59, 59, 997000),
            f"DATEADD(mm, DATEDIFF(mm, 0, {timestamp}), 0)": datetime(2024, 1, 1),
            f"DATEDIFF(day, {timestamp}, '1899-12-31')": -45321,
            "DATEDIFF_BIG(second, 0, '20000101')": 3155673600,
            f"{timestamp} - 1": datetime(2024, 1, 30, 15, 4, 5, 120000),
            f"EOMONTH({timestamp}, 1)": date(2024, 2, 29),
            "ISDATE('20240229') * 10 + ISDATE('20230229') + ISDATE('') + ISDATE(NULL)": 10,
            "DATEFROMPARTS(2024, 2, 29)": date(2024, 2, 29),
            "DATEFROMPARTS(2023, 2, 29)": ...,
            f"DATENAME(weekday, {timestamp}) + DATENAME(m, {timestamp}) + DATENAME(d, {timestamp})": "WednesdayJanuary31",
            f"FORMAT({timestamp}, 'yyyyMMdd_HHmmss.fff')": "20240131_150405.120",
            f"FORMAT({timestamp}, 'dddd/MMM')": "Wednesday/Jan",
            f"FORMAT({timestamp}, 'ddd, dd MMMM yy hh tt')": "Wed, 31 January 24 03 PM",
        },
    )


async def test_select_statements(sample_session):
    await assert_rows(
        sample_session,
        {
            "SELECT * FROM PERSON WHERE active = 0": [(2, "Bob", "OSLO ", D("20.25"), None, False)],
            "SELECT name FROM Person ORDER BY Name": [("ann",), ("Bob",), ("Émile",), ("Zoe",)],
            "SELECT id FROM Person ORDER BY Pay": [(3,), (4,), (1,), (2,)],
            "SELECT TOP 2 id FROM Person WITH (NOLOCK) ORDER BY Born DESC": [(4,), (3,)],
            "SELECT TOP (1) Id = -Id, 'a b' = 1 FROM Person p (NOLOCK) ORDER BY Id": [(-4, 1)],
            "SELECT id, 5 FROM Person ORDER BY 2, 1 OFFSET 1 ROWS FETCH NEXT 1 ROW ONLY": [(2, 5)],
            "SELECT id FROM dw.dbo.Person ORDER BY dbo.Person.id OFFSET 3 ROWS": [(4,)],
            "SELECT Pay / 4 FROM Person WHERE Born < '1990' OPTION (MAXDOP 1)": [(D("2.500000"),)],
            "SELECT Name + City FROM Person WHERE Id = 1": [("annOslo",)],
            "SELECT p.Id, c.* FROM Person p JOIN geo.City c ON c.Name = p.City ORDER BY p.Id": [
                (1, "oslo    ", 7), (2, "oslo    ", 7), (3, "åre     ", 1),
            ],
            "SELECT Id, Size FROM Person FULL JOIN geo.City c ON City = c.Name ORDER BY 1, 2": [
                (None, 9), (1, 7), (2, 7), (3, 1), (4, None),
            ],
            "SELECT COUNT(*) FROM Person a, Person b CROSS JOIN geo.City WHERE a.City = b.City": [(15,)],
            "SELECT COUNT(c.Size) FROM Person a LEFT JOIN Person b JOIN geo.City c ON c.Name = b.City"
            " ON a.Id = b.Id": [(3,)],
            "SELECT Size FROM geo.City c WHERE NOT EXISTS (SELECT * FROM Person WHERE City = c.Name)": [(9,)],
            "SELECT UPPER(RTRIM(City)), COUNT(*), SUM(Pay) FROM Person GROUP BY City"
            " HAVING City LIKE 'o%' OR COUNT(Pay) = 0 ORDER BY City": [
                ("ÅRE", 1, None), ("OSLO", 2, D("30.25")),
            ],
            "SELECT LEN(Name + City) FROM Person GROUP BY Name, Name + City ORDER BY 1": [
                (None,), (7,), (7,), (8,),
            ],
            "SELECT COUNT(DISTINCT City), MIN(Name), MAX(Name), MAX(Born), AVG(Id), AVG(Pay),"
            " COUNT_BIG(*) FROM Person": [(2, "ann", "Zoe", date(2003, 1, 2), 2, D("10.116666"), 4)],
            "SELECT SUM(Pay), AVG(Id), MAX(Id) + 1 FROM Person WHERE 1 = 0": [(None, None, None)],
            "SELECT COUNT(*) FROM (SELECT DISTINCT City, Id / 9 AS n FROM Person) t": [(3,)],
            "SELECT DISTINCT TOP 2 p.Active FROM Person p ORDER BY p.Active": [(False,), (True,)],
            "SELECT COUNT(*) FROM (SELECT City FROM Person UNION SELECT Name FROM geo.City) t": [(4,)],
            "SELECT Name FROM geo.City EXCEPT SELECT City FROM Person": [("Rome    ",)],
            "SELECT limit FROM (SELECT TOP (100) PERCENT Id limit FROM Person ORDER BY 1) anti WHERE limit > 3": [(4,)],
            "SELECT ABS(Id) % 2 FROM Person WHERE Id = 3": [(1,)],
            "SELECT SUM(1) FROM Person GROUP BY DATEDIFF(yy, GETDATE(), GETDATE() + Id / 9)": [(4,)],
            "SELECT Id FROM Person WHERE City = N'åRE ' OR 1 = 0": [(3,)],
            "SELECT Id FROM Person WHERE Name = N'éMILE ' AND N'ÅRE' = City": [(3,)],
            "SELECT COUNT(*) FROM Person WHERE City = 'oslo'": [(2,)],
            "SELECT COUNT(*) FROM Person a JOIN Person b ON ISNULL(a.City, '') = ISNULL(b.City, '')": [(6,)],
            "SELECT a.Id FROM Person a LEFT JOIN geo.City c ON 1 = 0 WHERE ISNULL(c.Name, 'bob') = a.Name": [(2,)],
            "SELECT 1 UNION SELECT 2 INTERSECT SELECT 3": [(1,)],
            "SELECT NULL n UNION ALL SELECT 1.5 UNION ALL SELECT 2 ORDER BY n DESC": [
                (D("2.0"),), (D("1.5"),), (None,),
            ],
            "SELECT 1 UNION ALL SELECT TOP 1 1 FROM Person": [(1,), (1,)],
            ";WITH a (n) AS (SELECT Id FROM Person), Person2 AS (SELECT n * 2 m FROM a)"
            " SELECT SUM(m) FROM person2": [(20,)],
            "SELECT b FROM (VALUES (1, NULL), (2, 'x')) AS v (a, b) WHERE a = 2": [("x",)],
            "SELECT (SELECT Size FROM geo.City WHERE Name = City) FROM Person WHERE Id = 2": [(7,)],
            "SELECT (SELECT Size FROM geo.City WHERE 1 = 0)": [(None,)],
            "SELECT ROW_NUMBER() OVER (PARTITION BY City ORDER BY Id DESC), RANK() OVER (ORDER BY City),"
            " DENSE_RANK() OVER (ORDER BY City), NTILE(2) OVER (ORDER BY Id) FROM Person ORDER BY Id": [
                (2, 3, 3, 1), (1, 3, 3, 1), (1, 2, 2, 2), (1, 1, 1, 2),
            ],
            "SELECT TOP 2 SUM(Pay) OVER (ORDER BY Id ROWS 1 PRECEDING), LAG(Name, 1, '-') OVER (ORDER BY"
            " Id), LEAD(Id) OVER (ORDER BY Id), FIRST_VALUE(Id) OVER (ORDER BY Pay), LAST_VALUE(Id) OVER"
            " (ORDER BY Id ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING) FROM Person ORDER BY Id": [
                (D("10.00"), "-", 2, 3, 4), (D("30.25"), "ann", 3, 3, 4),
            ],
        },
    )  # fmt: skip
    assert "more than one row" in await get_error_message(
        sample_session, "SELECT (SELECT Id FROM Person)"
    )
    assert "did you mean 'Name'" in await get_error_message(
        sample_session, "SELECT Nme FROM Person"
    )
    assert "ambiguous" in await get_error_message(
        sample_session, "SELECT Name FROM Person, geo.City"
    )


async def get_error_message(session, sql):
    with pytest.raises(DatabaseError) as error_info:
        await session.execute(sql)
    return str(error_info.value)


async def test_insert_update_and_delete_statements(sample_session):
    await assert_rows(
        sample_session,
        {
            "INSERT INTO Person (Name, Active) OUTPUT inserted.Id, INSERTED.Active AS a"
            " VALUES ('Eve', DEFAULT)": [(5, True)],
            "INSERT Person (Name, Pay) SELECT Name, Size / 3.0 FROM geo.City WHERE Size = 7"
            " SELECT Id, Pay FROM Person WHERE Id = SCOPE_IDENTITY()": [(6, D("2.33"))],
            "SET IDENTITY_INSERT Person ON INSERT Person (Id) VALUES (-1), (20)"
            " SET IDENTITY_INSERT Person OFF INSERT Person DEFAULT VALUES SELECT @@IDENTITY": [(D(21),)],
            "DELETE Person WHERE Id NOT BETWEEN 1 AND 4 SELECT @@ROWCOUNT": [(5,)],
            "INSERT Person (City) VALUES ('far too long a name')": "error",
            "INSERT geo.City VALUES ('OSLO', 1)": "error",
            "UPDATE Person SET Pay += 1.005, Active = 0 OUTPUT inserted.Pay WHERE Name = 'ANN'": [(D("11.01"),)],
            "UPDATE p SET p.Pay = ISNULL(c.Size, -1), Born = NULL FROM Person AS p LEFT JOIN geo.City c"
            " ON c.Name = p.City WHERE Id > 1 SELECT Pay FROM Person ORDER BY Id": [
                (D("11.01"),), (D("7.00"),), (D("1.00"),), (D("-1.00"),),
            ],
            "UPDATE geo.City SET Size = Id FROM Person WHERE City.Name = Person.City AND Id > 1"
            " SELECT Size FROM geo.City ORDER BY 1": [(2,), (3,), (9,)],
            "UPDATE c SET Size = 0 FROM Person JOIN geo.City c ON c.Name = City WHERE Id = 3"
            " SELECT Size FROM geo.City ORDER BY Name": [(0,), (2,), (9,)],
            "UPDATE geo.City SET Size = (SELECT SUM(Size) FROM geo.City)"
            " SELECT DISTINCT Size FROM geo.City": [(11,)],
            "WITH c AS (SELECT *, ROW_NUMBER() OVER (PARTITION BY City ORDER BY Id) AS n FROM Person)"
            " DELETE FROM c WHERE n > 1 SELECT Id FROM Person ORDER BY Id": [(1,), (3,), (4,)],
            "DELETE FROM p FROM geo.City c JOIN Person p ON p.City = c.Name WHERE c.Name = 'OSLO'"
            " SELECT Id FROM Person ORDER BY Id": [(3,), (4,)],
            "SELECT Id, Name + '!' AS Shout, Active INTO #copy FROM Person"
            " SELECT * FROM #COPY WHERE id = 4": [(4, "Zoe!", True)],
            "DELETE FROM Person INSERT Person (Name) OUTPUT inserted.Id SELECT 'a' WHERE 1 = 0": [],
            "INSERT #copy (Active) OUTPUT inserted.Id VALUES (1)": [(5,)],
            "TRUNCATE TABLE Person INSERT Person (Name) OUTPUT inserted.Id VALUES ('a')": [(1,)],
        },
    )  # fmt: skip


async def test_merge_applies_each_when_clause_to_the_original_rows(sample_session):
    merge = """
        MERGE INTO geo.City WITH (HOLDLOCK) AS t
        USING (VALUES ('OSLO', 1), (N'Åre', NULL), ('Bern', ?)) AS s (Name, Size) ON t.Name = s.Name
        WHEN MATCHED AND s.Size < t.Size THEN UPDATE SET t.Size = t.Size + s.Size, Name = 'Bergen'
        WHEN MATCHED THEN DELETE
        WHEN NOT MATCHED BY TARGET THEN INSERT (Name, Size) VALUES (s.Name, s.Size * 2)
        WHEN NOT MATCHED BY SOURCE THEN UPDATE SET Size = NULL;
        SELECT RTRIM(Name), Size FROM geo.City ORDER BY Name"""
    rows = await sample_session.execute(merge, [2])
    assert (rows.values, rows.changed) == ([("Bergen", 8), ("Bern", 4), ("Rome", None)], 4)
    duplicate_update = (
        "MERGE geo.City USING Person ON Id > 0 WHEN MATCHED THEN UPDATE SET Size = Id;"
    )
    assert "would update twice" in await get_error_message(sample_session, duplicate_update)
    assert await get_rows_or_error(sample_session, "SELECT SUM(Size) FROM geo.City") == [(12,)]


async def test_recursive_cte_enforces_maxrecursion(session):
    days = """
        WITH d (day, n, path) AS (
            SELECT CAST('20240101' AS DATE), 1, 'a'
            UNION ALL SELECT DATEADD(d, 1, day), n + 1, UPPER(path) FROM d WHERE n < {}
        ) SELECT TOP 1 * FROM d ORDER BY n DESC {}"""
    await assert_rows(
        session,
        {
            days.format(101, ""): [(date(2024, 4, 10), 101, "A")],
            days.format(102, ""): "error",
            days.format(366, "OPTION (MAXRECURSION 0)"): [(date(2024, 12, 31), 366, "A")],
        },
    )


async def test_ddl_and_table_existence_tests(sample_session):
    exists = [
        "OBJECT_ID(N'[geo].[city]', 'U') IS NOT NULL",
        "EXISTS (SELECT * FROM sys.objects WHERE object_id = OBJECT_ID(N'geo.City') AND type in (N'U'))",
        "EXISTS (SELECT 1 FROM INFORMATION_SCHEMA.TABLES WHERE TABLE_SCHEMA = 'geo' AND TABLE_NAME = 'City')",
        "EXISTS (SELECT name FROM sys.tables WHERE name = 'City' AND schema_id = SCHEMA_ID('geo'))",
    ]
    await assert_values(sample_session, {f"IIF({test}, 1, 0)": 1 for test in exists})
    any_schema_script = "IF EXISTS (SELECT 1 FROM sys.tables WHERE name = 'city') DELETE geo.City"
    assert (
        await sample_session.execute(f"CREATE SCHEMA geo\nGO\n{any_schema_script}")
    ).changed == 3
    await sample_session.execute(
        f"IF {exists[0]} DROP TABLE geo.City; DROP TABLE IF EXISTS geo.City, x"
    )
    await assert_values(sample_session, {f"IIF({test}, 1, 0)": 0 for test in exists})
    with pytest.raises(MissingTableError, match=r"no table geo\.City"):
        await sample_session.execute("DROP TABLE geo.City")
    await assert_rows(
        sample_session,
        {
            "IF NOT EXISTS (SELECT * FROM sysobjects WHERE name = 'Log' AND xtype = 'U')"
            " CREATE TABLE Log (n BIGINT IDENTITY, code VARCHAR(3) PRIMARY KEY, who INT REFERENCES"
            " Person (Id) ON DELETE CASCADE, at DATETIME CONSTRAINT d DEFAULT GETDATE(), cost MONEY)"
            " INSERT Log (code, who, cost) VALUES ('a', 1, 2)"
            " SELECT n, cost FROM Log WHERE at > '2020'": [(1, D("2.0000"))],
            "INSERT Log (code) VALUES ('A')": "error",
            "INSERT Log (code, who) VALUES ('b', 99)": "error",
            "CREATE UNIQUE NONCLUSTERED INDEX ix ON Log (who DESC) INCLUDE (cost)": [],
            "INSERT Log (code, who) VALUES ('b', 1)": "error",
            "DROP INDEX ix ON Log INSERT Log (code, who) VALUES ('c', 1) UPDATE STATISTICS Log": [],
            "CREATE TABLE #t (a INT) IF OBJECT_ID('tempdb..#t') IS NOT NULL DROP TABLE #t"
            " CREATE TABLE #t (b INT IDENTITY) TRUNCATE TABLE #t SELECT b FROM #t": [],
        },
    )


async def test_control_flow_variables_and_transactions(sample_session):
    await assert_rows(
        sample_session,
        {
            "USE [dw]\nGO\nSET NOCOUNT ON SET ANSI_NULLS ON\n go \nPRINT 'a' SELECT 1 /* /* ? */ */": [(1,)],
            "IF 1 = 1 BEGIN SELECT 1 END": [(1,)],
            "IF NULL = 1 SELECT 1; ELSE IF 1 = 2 SELECT 2 ELSE SELECT CASE WHEN 1 = 1 THEN 3 END": [(3,)],
            "DECLARE @a INT = 2.9, @b AS VARCHAR(2) SET @B = 'abc' SELECT @a, @b": [(2, "ab")],
            "DECLARE @n INT = 9 SELECT @n = Id FROM Person WHERE Id < 0 SELECT @n": [(9,)],
            "DECLARE @n INT SELECT @n = Id FROM Person ORDER BY Id SELECT TOP (@n - 3) @n FROM Person": [(4,)],
            "DECLARE @d DATE = '20011231', @f BIT = 1 SELECT Id FROM Person WHERE Born = @d AND Active = @f": [(3,)],
            "DECLARE @n INT = 1 SELECT Id / 9 + @n FROM Person GROUP BY Id / 9 + @n": [(1,)],
            "DECLARE @i INT = 0, @s INT = 0 WHILE 1 = 1 BEGIN SET @i += 1 IF @i = 2 CONTINUE"
            " IF @i > 4 BREAK SET @s = @s + @i END SELECT @s RETURN SELECT 0": [(8,)],
            "DECLARE @t TABLE (a INT) INSERT @t VALUES (1), (2) SELECT SUM(t.a) FROM @t t": [(3,)],
            "BEGIN TRAN DELETE Person ROLLBACK SELECT COUNT(*) FROM Person": [(4,)],
            "BEGIN TRANSACTION t1 BEGIN TRAN DELETE Person WHERE Id = 1 COMMIT SELECT @@TRANCOUNT"
            " COMMIT TRAN t1": [(1,)],
            "BEGIN TRY BEGIN TRAN DELETE Person SELECT 1 / 0 COMMIT END TRY BEGIN CATCH"
            " IF @@TRANCOUNT > 0 ROLLBACK SELECT COUNT(*) FROM Person END CATCH": [(3,)],
            "BEGIN TRY RAISERROR('a', 10, 1) WITH NOWAIT; THROW 50001, 'b', 1 END TRY"
            " BEGIN CATCH SELECT ERROR_MESSAGE(), ERROR_SEVERITY(), ERROR_STATE() END CATCH": [("b", 16, 1)],
            "WAITFOR DELAY '00:00:00.001' COMMIT": "error",
        },
    )  # fmt: skip
    rethrow_script = (
        "BEGIN TRY RAISERROR('%d of %s', 16, 1, 2, 'x') END TRY BEGIN CATCH THROW END CATCH"
    )
    assert await get_error_message(sample_session, rethrow_script) == "2 of x"
    assert "transaction open" in await get_error_message(
        sample_session, "BEGIN TRAN DELETE Person IF 1 = 0 COMMIT"
    )
    assert await get_rows_or_error(sample_session, "SELECT COUNT(*) FROM Person") == [(3,)]


async def test_markers_bind_in_source_order_after_translation(sample_session):
    sql = (
        "SELECT TOP (?) CHARINDEX(?, ? + Name), -- ?\n DATEDIFF(d, ?, ?), ? FROM Person ORDER BY Id"
    )
    values = [1, "N", "__", date(2020, 1, 1), datetime(2020, 1, 3, 4), None]
    assert await get_rows_or_error(sample_session, sql, values) == [(4, 2, None)]
    assert await get_rows_or_error(sample_session, "SELECT @A + :b", {"@a": D("1.5"), "b": 1}) == [
        (D("2.5"),)
    ]
    assert "2 '?' marker(s), but there are 1" in await get_rows_or_error(
        sample_session, "SELECT ?, ?", [1]
    )


async def read_table(session, query, parameters=()):
    schema = await session.query_schema(query, parameters)
    batch = await session.fetch(await session.open_cursor(query, parameters), 100)
    assert batch is None or batch.schema == schema
    return pa.Table.from_batches([batch] if batch else [], schema)


async def test_source_query_has_sql_server_types_and_names(sample_session):
    query = """SET NOCOUNT ON DECLARE @max_id INT = ?
        SELECT [NAME], Pay * 2 AS [Twice it], DATEADD(d, 1, Born) Next, CAST(Id AS BIT) AS b, 1.5
        FROM Person WHERE Id <= @max_id"""
    table = await read_table(sample_session, query, [1])
    assert table.to_pylist() == [
        {"NAME": "ann", "Twice it": 20, "Next": date(1980, 3, 1), "b": True, "column_5": D("1.5")}
    ]
    assert table.schema.field(1).type == pa.decimal128(12, 2)
    assert (await read_table(sample_session, query, [0])).schema == table.schema
    with pytest.raises(DatabaseError, match="a source that is not a SELECT"):
        await sample_session.query_schema("DELETE Person SELECT 1")


async def test_batch_writes_ignore_case_and_quoting_of_names(sample_session, database):
    batch = pa.record_batch({"Code": ["a", "b"], "My Count": [1, 2]})
    await sample_session.create_table("[Stage].[My Table]", batch.schema, ["Code"])
    await sample_session.insert('dw."STAGE"."my table"', batch.rename_columns(["CODE", "my count"]))
    await sample_session.upsert(
        "stage.My Table", pa.record_batch({"code": ["b"], "my count": [5]}), ["CODE"]
    )
    table = sample_session.quote_table("stage.[my table]")
    parameter_rows = pa.record_batch({"code": ["A ", "c"], "n": [7, 8]})
    await sample_session.execute_each(
        f"UPDATE {table} SET [my count] = LEN(?) + [my count] + ?", parameter_rows[:1]
    )
    await sample_session.execute_each(
        f"DECLARE @c VARCHAR(9) = ? IF NOT EXISTS (SELECT 1 FROM {table} WHERE code = @c)"
        f" INSERT {table} VALUES (@c, ?)",
        parameter_rows,
    )
    physical = '"Stage_My Table"' if database.kind == "sqlite" else 'stage."My Table"'
    assert database.run_sql(f"SELECT * FROM {physical} ORDER BY 1") == [
        ("a", 9),
        ("b", 13),
        ("c", 8),
    ]
    assert await get_rows_or_error(sample_session, f"INSERT {table} VALUES ('A', 1)") == "error"
    assert await sample_session.get_default_sources("dbo.PERSON") == {
        "Id": "identity",
        "Active": "default",
    }
    assert await sample_session.table_schema("dbo.[My Table]") is None
    await sample_session.insert("person", pa.record_batch({"id": [50]}))
    assert await get_rows_or_error(
        sample_session, "INSERT Person (Pay) OUTPUT inserted.Id VALUES (1)"
    ) == [(51,)]


async def test_native_tables_are_usable_from_tsql(session, database):
    database.run_sql("CREATE TABLE Plain (Id INTEGER, Flag BOOLEAN, Amount NUMERIC, At TIMESTAMP)")
    database.run_sql("""INSERT INTO Plain VALUES (1, true, 10, '2020-01-02T00:00:00')""")
    database.run_sql('CREATE TABLE "Quoted" ("Id" INTEGER, "At" TIMESTAMP WITH TIME ZONE)')
    query = "SELECT p.[ID], Amount / 4 FROM dbo.[PLAIN] p WHERE Flag = 1 AND At = '20200102'"
    assert await get_rows_or_error(session, query) == [(1, D("2.5"))]
    assert await get_rows_or_error(
        session, "INSERT quoted (id) VALUES (2) SELECT * FROM quoted"
    ) == [(2, None)]
    assert "cannot translate a conversion" in await get_error_message(
        session, "UPDATE quoted SET at = GETDATE()"
    )


@settings(max_examples=60)
@given(*[st.text("aAbé É%_", max_size=5)] * 2, st.dates(), st.integers(-40, 40))
async def test_text_and_date_functions_match_a_python_model(session, text, other_text, day, number):
    sql = "SELECT IIF(@a = @b, 1, 0), LEN(@a), TRY_CAST(@text AS DATE), DATEPART(dw, @day), @n / 7"
    values = {"a": text, "b": other_text, "text": day.isoformat(), "day": day, "n": number}
    are_equal = text.rstrip().lower() == other_text.rstrip().lower()
    expected = are_equal, len(text.rstrip()), day, day.isoweekday() % 7 + 1, int(number / 7)
    assert await get_rows_or_error(session, sql, values) == [expected]
