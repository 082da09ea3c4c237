"""The web page in Chromium, served by `packtrain serve` or written by `show --html`."""

import json
import re
import subprocess

import pytest
import yaml
from playwright.sync_api import expect

from support import dtsx
from support.project_directory import COMMAND, ProjectDirectory

SECRET = "tr0ub4dor&3"
MARKUP = "<img src=x onerror=\"alert('x')\"><!--<script>"
ACTIONS_SOURCE = f"""
def note(ctx):
    with ctx.locate(ctx.path.partition("/")[0]).open("a") as notes:
        notes.write(ctx.path.partition("/")[2] + "\\n")

def gate(ctx):
    if not ctx.locate("open").exists():
        raise RuntimeError(f"the gate is shut on {{ctx.parameters['day']}}")

def log_and_raise_markup(ctx):
    ctx.log.warning({MARKUP!r} + "</script>", key=ctx.parameters["key"])
    raise ValueError({MARKUP!r} + "</script> " + ctx.parameters["key"])

def log_many_lines(ctx):
    for number in range(3000):
        ctx.log.write("error" if number == 1500 else "info", f"line {{number}}.", {{}})
"""
PACKAGES = {
    "load": """
        parameters:
          day: {type: date, required: true}
          full: false
        tasks:
          first: {python: "steps:note"}
          hold: {after: first, wait: {file: go, every: 10ms, stable_for: 0}}
          gate: {after: hold, python: "steps:gate"}
          last: {after: gate, python: "steps:note"}
    """,
    "marked": """
        tasks:
          first: {python: "steps:note"}
          stuck: {wait: 1h, after: first}
          other: {python: "steps:note"}
          last: {after: stuck, python: "steps:note"}
    """,
    "rude": json.dumps(
        {
            "parameters": {"text": MARKUP, "url": f"postgresql://etl:{SECRET}2@db.example.com"},
            "tasks": {
                MARKUP: {"python": "steps:log_and_raise_markup", "description": MARKUP},
                "b": {"after": {"task": MARKUP, "when": f'@key == "{SECRET}"'}, "wait": 0},
            },
        }
    ),
    "nested": """
        tasks:
          talk: {python: "steps:log_many_lines"}
          each: {after: talk, foreach: {files: "*.csv", tasks: {call: {package: copy}}}}
    """,
    "copy": """
        tasks:
          rows:
            flow:
              source: {read: {file: orders.csv, columns: {id: int}}}
              big: {filter: id > 1}
              save: {write: {file: big.txt, format: csv}}
    """,
}
PROJECT = f"""
    name: dw
    parameters:
      key: {{default: "{SECRET}", sensitive: true}}
    jobs:
      nightly: load
      marked: marked
      held: {{package: Old Load.v2, after_failure: hold, schedules: {{cron: "0 0 29 2 *"}}}}
      yearly: {{package: copy, schedules: {{cron: "0 0 29 2 *"}}}}
"""


SSIS_NAMES = ('Load dbo.Customer\'s "new" rows', "Gate 1.0 (a&b) #1? 100%")


def write_ssis(project_directory):
    """Write an SSIS package that fails at its second task, and its conversion to YAML."""
    ssis = dtsx.SsisDirectory(project_directory.path)
    first, second = SSIS_NAMES
    steps = dtsx.build_sql_task(first, "SELECT 1"), dtsx.build_gated_task(second)
    file = ssis.write(
        "ssis/Old Load.v2.dtsx", dtsx.build_package(*steps, edges=dtsx.build_chain(*SSIS_NAMES))
    )
    package = yaml.safe_load((ssis.convert(file) / "packages/Old Load.v2.yaml").read_text())
    package["connections"]["dw"] = f"tsql+{ssis.url}"
    project_directory.write("packages/Old Load.v2.yaml", json.dumps(package))


@pytest.fixture(scope="module")
def served_project(browser, tmp_path_factory):
    project_directory = ProjectDirectory(tmp_path_factory.mktemp("served"))
    project_directory.write("project.yaml", PROJECT)
    project_directory.write("steps.py", ACTIONS_SOURCE)
    project_directory.write("orders.csv", "id\n1\n2\n3\n")
    for name, text in PACKAGES.items():
        project_directory.write(f"packages/{name}.yaml", text)
    write_ssis(project_directory)
    command = [*COMMAND, "serve", project_directory.path, "--port", "0", "--grace", "10ms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            project_directory.link = next(
                line.split()[-1] for line in daemon.stdout if "Sign in" in line
            )
            project_directory.address = project_directory.link.partition("#")[0]
            yield project_directory
        finally:
            daemon.terminate()


def click(container, role, name):
    container.get_by_role(role, name=name, exact=True).first.click()


def confirm_action(page, label, dialog_label=None):
    click(page, "button", label)
    click(page.get_by_role("dialog"), "button", dialog_label or label)
    expect(page.get_by_role("dialog")).to_have_count(0)


def expect_status(page, status):
    expect(page.locator("h1 .badge")).to_have_text(status)


def find_node(page, name):
    return page.locator(".node > .title").filter(has=page.get_by_text(name, exact=True))


def start_package(page, served_project, name):
    page.goto(served_project.link)
    page.get_by_text("Start a package").click()
    click(page.locator(".packages"), "link", name)
    click(page, "button", "Start")


def test_page_starts_run_shows_failure_and_resumes(page, served_project):
    page.goto(served_project.link)
    click(page, "link", "Start nightly")
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], cookie["path"]) == (True, "Strict", "/api")
    assert "key=" not in page.url
    expect(page.get_by_label("day")).to_have_attribute("type", "date")
    expect(page.get_by_label("key")).to_have_attribute("type", "password")
    page.get_by_label("day").fill("2027-01-05")
    page.get_by_label("full").select_option("true")
    click(page, "button", "Start")

    expect(find_node(page, "hold")).to_contain_text("running")
    expect(find_node(page, "last")).to_contain_text("pending")
    served_project.write("go", "")
    expect(page.get_by_role("region", name="Cause")).to_contain_text("shut on 2027-01-05")
    expect(find_node(page, "gate")).to_contain_text("failed")
    expect(find_node(page, "last")).to_contain_text("not run")

    click(page, "link", "Overview")
    card = page.get_by_role("article").filter(has_text="nightly")
    expect(card).to_contain_text("the gate is shut")
    served_project.write("open", "")
    click(card, "button", "Resume")
    page.get_by_role("dialog").wait_for()
    page.keyboard.press("Enter")
    expect_status(page, "succeeded")
    assert served_project.read("load") == "first\nlast\n"
    expect(find_node(page, "first")).to_contain_text("restored")

    click(page, "link", "Details")
    expect(page.locator(".details")).to_contain_text("fulltrue")
    click(page, "link", "Attempt 1")
    page.reload()
    expect_status(page, "failed")
    assert all(url.startswith(served_project.address) for url in page.requested_urls)


def test_mobile_page_cancels_run_and_resumes_with_marks(page, served_project):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(served_project.link)
    click(page, "link", "Start marked")
    click(page, "button", "Start")
    expect(find_node(page, "stuck")).to_contain_text("running")
    expect(find_node(page, "other")).to_contain_text(re.compile(r"· [\d.]+m?s"))
    confirm_action(page, "Cancel", "Cancel the run")
    expect_status(page, "cancelled")
    for name, mark in (("stuck", "Mark done"), ("other", "Mark to redo")):
        find_node(page, name).click()
        expect(page.get_by_role("complementary").locator("h2")).to_contain_text(name)
        click(page, "button", mark)
    confirm_action(page, "Resume")
    expect_status(page, "succeeded")
    assert sorted(served_project.read("marked").split()) == ["first", "last", "other", "other"]
    for view in ("Timeline", "Log", "Details", "Runs", "Overview"):
        click(page, "link", view)
        expect(page.get_by_role("link", name=view, exact=True)).to_have_attribute(
            "aria-current", "true"
        )
        expect(page.get_by_text("Loading")).to_have_count(0)
        assert page.locator("html").evaluate("(element) => element.scrollWidth") == 360, view


def test_graph_expands_nested_tasks_and_log_is_paged(page, served_project):
    start_package(page, served_project, "nested")
    expect_status(page, "succeeded")
    for name in ("each", "1. orders.csv", "call", "rows"):
        find_node(page, name).press("Enter")
    expect(page.locator(".label")).to_have_text(["3 rows", "2 rows"])
    page.reload()
    expect(page.locator(".step .name")).to_have_text(["source", "big", "save"])
    click(page, "link", "Timeline")
    expect(page.get_by_role("img", name="on the critical path")).to_have_count(5)

    click(page, "link", "Log")
    log = page.get_by_role("group", name="Log")
    expect(log.locator(".row").last).to_contain_text("nestedsucceeded")
    page.get_by_label("Task", exact=True).select_option("nested/talk")
    expect(page.get_by_text("3,002 lines")).to_be_visible()
    log.press("Home")
    expect(log.get_by_text("line 0.")).to_be_in_viewport()
    assert log.locator(".row").count() < 100
    click(page, "link", "error")
    expect(log.locator(".message")).to_have_text(["line 1500."])
    page.get_by_role("searchbox").fill("no such words")
    expect(page.get_by_text("No line matches")).to_be_visible()


def expect_escaped_markup_and_no_secret(page):
    expect(page.get_by_role("region", name="Cause")).to_contain_text(f"{MARKUP}</script> ***")
    expect(find_node(page, MARKUP)).to_be_visible()
    expect(page.locator(".label")).to_have_text('if @key == "…"')
    for view, text in (("Timeline", MARKUP), ("Log", "</script> key=***"), ("Details", MARKUP)):
        click(page, "link", view)
        expect(page.locator(f".panes > .{view.lower()}")).to_contain_text(text)
        assert (page.locator("img").count(), "tr0ub4dor" in page.content()) == (0, False)


def test_page_and_export_escape_markup_and_omit_secrets(page, served_project):
    responses = []

    def record_response(route):
        response = route.fetch()
        responses.append(response)
        route.fulfill(response=response)

    page.route("**/api/**", record_response)
    start_package(page, served_project, "rude")
    expect_escaped_markup_and_no_secret(page)
    page.unroute_all(behavior="wait")
    assert not [response.url for response in responses if "tr0ub4dor" in response.text()]

    run_id = re.search(r"runs/(\w+)", page.url)[1]
    assert served_project.run_cli("show", run_id, "--html", "run.html").returncode == 0
    assert "tr0ub4dor" not in served_project.read("run.html")
    page.goto((served_project / "run.html").as_uri())
    page.requested_urls.clear()
    page.reload()
    expect_escaped_markup_and_no_secret(page)
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)
    assert {url.partition(":")[0] for url in page.requested_urls} <= {"file", "data"}
    click(page, "link", "Log")
    click(page, "link", "warning")
    expect(page.locator(".rows .level")).to_have_text(["warning", "error", "error"])


def test_page_handles_invalid_link_pause_disconnect_and_sign_out(page, served_project):
    headers = page.goto(served_project.link + "0").headers
    assert "default-src 'none'; script-src 'self'" in headers["content-security-policy"]
    expect(page.get_by_role("alert")).to_contain_text("That link has run out")
    page.get_by_label("Token").fill(served_project.read(".packtrain/state.db-token"))
    page.keyboard.press("Enter")
    row = page.get_by_role("row").filter(has_text="yearly")
    expect(row).to_contain_text("29 Feb")
    confirm_action(page, "Pause yearly", "Pause")
    expect(row).to_contain_text("paused")
    confirm_action(page, "Unpause yearly", "Unpause")
    expect(row).to_contain_text("29 Feb")

    page.context.set_offline(True)
    click(page, "link", "Runs")
    expect(page.get_by_role("alert")).to_contain_text("The daemon does not answer")
    page.context.set_offline(False)
    page.goto(f"{served_project.address}#/runs/0123456789ab")
    expect(page.get_by_text("there is no run '0123456789ab'")).to_be_visible()
    click(page, "button", "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_page_shows_ssis_names_hold_and_undeployed_changes(page, served_project):
    first, second = SSIS_NAMES
    options = "--connection", "dw=tsql+sqlite:///../dw.db", "--state", ".packtrain/state.db"
    page.goto(served_project.link)
    for target in (["ssis/Old Load.v2.dtsx", *options], ["catalog:dw", "held"]):
        run_id = re.search(r"Run (\w+) failed", served_project.run_cli("run", *target).stdout)[1]
        page.goto(f"{served_project.address}#/runs/{run_id}")
        expect(page.get_by_role("region", name="Cause")).to_contain_text(second)
        find_node(page, first).click()
        expect(page.get_by_role("complementary").locator("h2")).to_contain_text(first)
    click(page, "link", "Overview")
    row = page.get_by_role("row").filter(has_text="held")
    expect(row).to_contain_text("on hold")
    served_project.write("fix.py", "")
    served_project.run_sql("INSERT INTO gate VALUES ('open')")
    click(page.get_by_role("article").filter(has_text="held"), "button", "Resume")
    expect(page.get_by_role("dialog")).to_contain_text("has changes since version 1")
    click(page.get_by_role("dialog"), "button", "Resume")
    expect_status(page, "succeeded")
    click(page, "link", "Overview")
    expect(row).to_contain_text("29 Feb")


RANDOM_LAYOUTS_SCRIPT = """async () => {
    const { computeLayout } = await import("./static/run/layout.js");
    let seed = 1;
    const random = (below) => (seed = (seed * 48271) % 2147483647) % below;
    return Array.from({ length: 60 }, () => {
        const boxes = Array.from({ length: 1 + random(14) }, () => ({ width: 50 + random(400), height: 30 + random(200) }));
        const edges = boxes.flatMap((to, n) => boxes.slice(0, n).filter(() => !random(4)).map((from) => ({ from, to })));
        const size = computeLayout(boxes.toReversed(), edges, { rowGap: 30, maxWidth: 900 });
        return { size, boxes, lines: edges.map((edge) => edge.points) };
    });
}"""


def test_layout_has_no_overlaps_and_only_downward_edges(page, served_project):
    page.goto(served_project.address)
    for layout in page.evaluate(RANDOM_LAYOUTS_SCRIPT):
        boxes = [
            (box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"])
            for box in layout["boxes"]
        ]
        lanes = []
        for points in layout["lines"]:
            assert [y for _, y in points] == sorted(y for _, y in points)
            lanes += [
                (*top, *bottom) for top, bottom in zip(points[::2], points[1::2], strict=False)
            ]
        for box in boxes:
            left, top, right, bottom = box
            assert -0.01 < left < right < layout["size"]["width"] + 0.01
            assert 0 <= top < bottom <= layout["size"]["height"]
            overlapping = [
                other
                for other in boxes + lanes
                if other[0] < right and left < other[2] and other[1] < bottom and top < other[3]
            ]
            assert overlapping == [box]
