"""How quickly the web page opens a big run in Chromium, and how evenly it scrolls.

python benchmarks/page.py --tasks 5000 --lines 200000

"First" is from a new daemon, which has read nothing of the run; "again" is a second browser's
time. A scroll is 240 frames of 120 pixels each, and a jump is to the middle of the log.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

COMMAND = [sys.executable, "-m", "packtrain"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
VIEWS = {"graph": ".node", "timeline": ".rows .lane", "log": ".rows .message"}
STEPS = """
def talk(ctx):
    for number in range(ctx.parameters["lines"]):
        ctx.log.write("info" if number else "warning", f"copied batch {number}", {"rows": 1000})
"""
SCROLL = """async () => {
    const list = document.querySelector(".scroller"), gaps = [];
    const step = list.scrollTop ? -120 : 120;
    for (let last = await new Promise(requestAnimationFrame); gaps.length < 240; ) {
        list.scrollTop += step;
        const now = await new Promise(requestAnimationFrame);
        gaps.push(now - last);
        last = now;
    }
    return gaps;
}"""


def write_project(directory, tasks, lines):
    """Write a project with 50 parallel task chains."""
    graph = {
        f"task_{n}": {"python": "steps:talk", "after": [f"task_{n - 50}"] * (n >= 50)}
        for n in range(tasks)
    }
    package = {"parameters": {"lines": lines // tasks}, "tasks": graph}
    (directory / "packages").mkdir()
    (directory / "packages/big.yaml").write_text(json.dumps(package))
    (directory / "project.yaml").write_text("name: big")
    (directory / "steps.py").write_text(STEPS)


def run_packtrain(*arguments):
    return subprocess.run([*COMMAND, *arguments], check=True, capture_output=True, text=True).stdout


@contextmanager
def run_daemon(directory):
    command = [*COMMAND, "serve", directory, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
        try:
            yield next(line.split()[-1].decode() for line in daemon.stdout if b"Sign in" in line)
        finally:
            daemon.terminate()


def seconds_until(page, selector, act):
    began = time.perf_counter()
    act()
    page.wait_for_function("(it) => document.querySelector(it)", arg=selector)
    return time.perf_counter() - began


def open_view(browser, link, address, view):
    """A whole load of the page, with its scripts, in a browser that is already signed in."""
    page = browser.new_page(viewport={"width": 1440, "height": 900}, bypass_csp=True)
    if link:
        page.goto(link)
        page.wait_for_selector(".packages")
        page.goto("about:blank")
    return page, seconds_until(page, VIEWS[view], lambda: page.goto(address, wait_until="commit"))


def measure_view(browser, directory, id, view):
    with run_daemon(directory) as link:
        address = f"{link.partition('#')[0]}#/runs/{id}/{view}"
        page, first = open_view(browser, link, address, view)
        page.close()
        page, again = open_view(browser, link, address, view)
        print(f"{view}: first {first:.2f}s, again {again:.2f}s")
        if view != "graph":
            gaps = page.evaluate(SCROLL)
            median, worst = statistics.median(gaps), max(gaps)
            late = sum(gap > 25 for gap in gaps)
            print(f"  scroll: {median:.1f}ms a frame, worst {worst:.0f}ms, {late} of 240 late")
        if view == "log":
            jump = "(list) => { list.scrollTop = list.scrollHeight / 2; return new Promise(requestAnimationFrame).then(() => new Promise(requestAnimationFrame)) }"
            took = seconds_until(
                page, VIEWS[view], lambda: page.locator(".scroller").evaluate(jump)
            )
            warnings = f"{address}?level=warning"
            only = ".rows:has(.message):not(:has([data-level=info]))"
            filtered = seconds_until(page, only, lambda: page.goto(warnings))
            print(f"  jump: {took:.2f}s; a new filter: {filtered:.2f}s")
        page.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=5000)
    parser.add_argument("--lines", type=int, default=200_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        write_project(directory := Path(scratch), options.tasks, options.lines)
        run_packtrain("deploy", directory)
        run_packtrain("run", directory)
        id = json.loads(run_packtrain("runs", directory, "--json"))[0]["id"]
        print(f"{options.tasks:,} tasks, {options.lines:,} lines; load {os.getloadavg()[0]:.1f}")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for view in VIEWS:
            measure_view(browser, directory, id, view)
        began = time.perf_counter()
        run_packtrain("show", directory, "--html", file := directory / "run.html")
        written = time.perf_counter() - began
        _, opened = open_view(browser, None, file.as_uri(), "graph")
        size = file.stat().st_size / 1e6
        print(f"show --html: {size:.0f} MB, written in {written:.1f}s, opens in {opened:.2f}s")


if __name__ == "__main__":
    main()
