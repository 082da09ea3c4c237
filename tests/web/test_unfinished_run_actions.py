"""The page's actions for a job's unfinished run: starting with `--fresh`, abandoning and resuming."""

import subprocess

import pytest
from playwright.sync_api import expect

from support.project_directory import COMMAND

PROJECT = """
    connections: {dw: 'sqlite:///dw.db'}
    jobs: {nightly: load, report: {package: report, triggers: {signal: ready}}}
"""
PACKAGE = """
    tasks:
      insert: {sql: {connection: dw, query: INSERT INTO sales VALUES (1)}}
      publish: {after: insert, fail: publishing is unavailable}
"""


@pytest.fixture
def sign_in_link(project_directory):
    """The link to a daemon whose job `nightly` has failed after a commit."""
    project_directory.run_sql("CREATE TABLE sales (id INTEGER)")
    project_directory.write("project.yaml", PROJECT)
    project_directory.write("packages/report.yaml", "tasks: {report: {log: done}}")
    project_directory.write("packages/load.yaml", PACKAGE)
    project_directory.run_cli("run", ".", "nightly")
    command = [*COMMAND, "serve", project_directory.path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            yield next(line.split()[-1] for line in daemon.stdout if "Sign in" in line)
        finally:
            daemon.terminate()


def test_page_offers_fresh_start_and_abandons_run(page, sign_in_link, project_directory):
    page.goto(sign_in_link)
    page.get_by_role("link", name="Start nightly").click()
    start_button = page.get_by_role("button", name="Start", exact=True)
    start_button.click()
    page.get_by_label("Start anyway").check()
    start_button.click()
    status_badge = page.locator("h1 .badge")
    expect(status_badge).to_have_text("failed")
    assert project_directory.run_sql("SELECT count(*) FROM sales") == [(2,)]

    page.get_by_role("button", name="Abandon").click()
    page.get_by_role("button", name="Abandon the run").click()
    expect(status_badge).to_have_text("abandoned")
    expect(page.get_by_role("region", name="Cause")).to_contain_text("cannot be resumed")
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)


def test_page_cancels_and_resumes_queued_run(page, sign_in_link, project_directory):
    project_directory.run_cli("pause", "report")
    project_directory.run_cli("signal", "ready")
    page.goto(sign_in_link)
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("link", name="report").click()
    status_badge = page.locator("h1 .badge")
    expect(status_badge).to_have_text("queued")

    page.get_by_role("button", name="Cancel", exact=True).click()
    page.get_by_role("button", name="Cancel the run").click()
    expect(status_badge).to_have_text("cancelled")
    page.get_by_role("button", name="Resume").click()
    page.get_by_role("dialog").get_by_role("button", name="Resume").click()
    expect(status_badge).to_have_text("succeeded")
    expect(page.locator(".metadata")).to_contain_text("by a signal")
