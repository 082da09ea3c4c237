"""Export of a run's page as one self-contained HTML file, which makes no network request."""

import html
import json
import posixpath
import re
import secrets
from base64 import b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import anyio

from packtrain.daemon.report.log_lines import read_log_lines
from packtrain.daemon.report.report_builder import ReportBuilder
from packtrain.daemon.web.assets import build_security_policy, read_static_files
from packtrain.errors import RefusedError
from packtrain.runtime.launch.run_launcher import RunLauncher
from packtrain.state.journal.log_index import LogIndex
from packtrain.state.journal.queries import RunSummary

MAX_LOG_LINES = 250_000

_RELATIVE_IMPORT = re.compile(r'(?<= from ")\.[^"]+(?=";$)', re.MULTILINE)
_STYLESHEET_PATH = re.compile(r"styles/\w+\.css")
_DOCUMENT_TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style nonce="{nonce}">{style}</style>
<script nonce="{nonce}" type="importmap">{modules}</script>
<script nonce="{nonce}" type="module">import "standalone.js";</script>
</head>
<body>
<div id="app"><main><h1>{title}</h1><pre>{cause}</pre>
<p>Open this file in a browser that runs JavaScript to see the tasks and the log.</p></main></div>
<script id="data" type="application/json">{data}</script>
</body>
</html>
"""


async def export_run_page(launcher: RunLauncher, run: RunSummary, file: Path) -> None:
    """Write the page of `run`, from the state file of `launcher`, to `file`.

    Only the last `MAX_LOG_LINES` lines of the log are included.
    """
    run_data = await _collect_run_data(launcher, run)
    static_files = read_static_files()
    stylesheet_paths = _STYLESHEET_PATH.findall(static_files["index.html"])
    nonce = secrets.token_hex(16)
    document = _DOCUMENT_TEMPLATE.format(
        policy=build_security_policy(script=f"'nonce-{nonce}'", style=f"'nonce-{nonce}'"),
        nonce=nonce,
        title=html.escape(f"{run.job or run.package} {run.status} · {run.id}"),
        cause=html.escape(str(run.error or "")),
        style="".join(static_files[path] for path in stylesheet_paths),
        modules=json.dumps({"imports": _build_import_map(static_files, "standalone.js")}),
        data=json.dumps(run_data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    try:
        await anyio.Path(file).write_text(document, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise RefusedError(f"cannot write {file}: {error.strerror}") from None


async def _collect_run_data(launcher: RunLauncher, run: RunSummary) -> dict[str, Any]:
    """Return the data that `standalone.js` reads: a report for each attempt, and the log."""
    latest_report = await ReportBuilder(launcher, run.attempt).build_report(run)
    assert latest_report
    earlier_reports = [
        await ReportBuilder(launcher, attempt["number"]).build_report(run)
        for attempt in latest_report["attempts"]
        if attempt["number"] != run.attempt
    ]
    repository = launcher.require_repository()
    positions = await LogIndex(repository.database, run.id, "", "debug", "").find_positions()
    return {
        "written": datetime.now(UTC).isoformat(),
        "reports": [*earlier_reports, latest_report],
        "lines": await read_log_lines(repository.history, positions[-MAX_LOG_LINES:]),
        "lines_left_out": max(0, len(positions) - MAX_LOG_LINES),
    }


def _build_import_map(static_files: Mapping[str, str], entry_module: str) -> dict[str, str]:
    """Return a data URL for `entry_module` and each module that it imports, by module path."""
    data_urls: dict[str, str] = {}
    pending_modules = [entry_module]
    while pending_modules:
        module_path = pending_modules.pop()
        if module_path in data_urls:
            continue
        source, imported_modules = _resolve_imports(module_path, static_files[module_path])
        data_urls[module_path] = (
            f"data:text/javascript;base64,{b64encode(source.encode()).decode()}"
        )
        pending_modules.extend(imported_modules)
    return data_urls


def _resolve_imports(module_path: str, source: str) -> tuple[str, list[str]]:
    """Return `source` with its relative imports replaced by module paths, and those paths.

    A data URL has no base directory against which a relative import could be resolved.
    """
    directory = posixpath.dirname(module_path)
    imported_modules = []

    def resolve_specifier(match: re.Match[str]) -> str:
        imported_module = posixpath.normpath(posixpath.join(directory, match[0]))
        imported_modules.append(imported_module)
        return imported_module

    return _RELATIVE_IMPORT.sub(resolve_specifier, source), imported_modules
