import re

from support.project_directory import REPOSITORY


def test_documented_dask_example_prints_its_result(project_directory, cluster):
    page = (REPOSITORY / "docs" / "dask.md").read_text()
    page = page.replace("tcp://127.0.0.1:8786", cluster.address)
    for name, content in re.findall(r'(?:# |title=")(primes/[\w./]+)"?\n(.*?)```', page, re.DOTALL):
        project_directory.write(name, content)
    command, expected_output = re.search(
        r'^packtrain (.*?) +# prints "(.*)"', page, re.MULTILINE
    ).groups()
    process = project_directory.run_cli(*command.split())
    assert process.returncode == 0, process.stderr
    assert expected_output in process.stdout + process.stderr
