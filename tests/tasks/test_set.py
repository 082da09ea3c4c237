async def test_set_assigns_in_order(project_directory):
    task = {"a": "@a + 1", "b": '"n" + (DT_WSTR, 9)@a', "c": True}
    result = await project_directory.run_task("set", task, variables={"a": 1, "b": "", "c": False})
    assert result.variables == {"a": 2, "b": "n2", "c": True}


async def test_parallel_increments_all_count(project_directory):
    result = await project_directory.expect_success(f"""
        variables: {{n: 0}}
        tasks:
          each:
            foreach:
              items: {list(range(50))}
              as: i
              parallel: 8
              tasks: {{add: {{set: {{n: "@n + 1"}}}}}}
    """)
    assert result.variables["n"] == 50


async def test_failed_assignment_reverts_earlier_assignments(project_directory):
    package = project_directory.build_package(
        "set", {"a": "5", "b": "1 / @b"}, variables={"a": 1, "b": 0}
    )
    result = await project_directory.run(package)
    assert (result.status, result.variables) == ("failed", {"a": 1, "b": 0})


async def test_validation_reports_every_bad_assignment(project_directory):
    task = {"totl": "1", "total": '1 + "a"'}
    first, second = await project_directory.validate(
        project_directory.build_package("set", task, variables={"total": 0})
    )
    assert "did you mean 'total'" in first.message
    assert '1 + "a"' in second.message
