"""Every name that the manual shows can be imported, under the path that it shows."""

import inspect
from pkgutil import resolve_name

import pytest

DOCUMENTED_NAMES = {
    "packtrain": """
        Child Connection Context Daemon DefinitionError DuplicateFiringError Expr For Foreach
        NotFoundError OverlapError Package PacktrainError Project RefusedError Result Run
        RunFailedError Runtime Scheduler Sequence StateError Subscriber Task TaskError TaskType
        UnfinishedRunError UnknownRunError UnknownTargetError
        Runtime.run Runtime.start Runtime.resume Runtime.start_resume Runtime.abandon
        Runtime.validate Runtime.load Runtime.get Runtime.runs Runtime.summary Runtime.history
        Runtime.cancel_all Run.events Run.cancel Run.wait Result.raise_for_status Daemon.app
        Context.locate Context.idle Context.remember Context.recall Context.progress
        Context.connection Context.connection_settings Context.stage_file Context.stage_changes
        Context.record_inputs Context.mask_values Context.in_thread Context.cancelled
    """,
    "packtrain.events": """
        Event Event.as_dict RunStarted RunFinished ValidationStarted ValidationFinished TaskStarted
        TaskRetrying TaskFinished RolledBack Progress Log
    """,
    "packtrain.contracts": """
        Connection.check Database.open Database.was_committed Database.writer_lock Executor Format
        Reading Session.abort Session.begin Session.close Session.commit Session.prepare
        Session.restore_settings Session.take_effects Session.waits_for Subscriber.deadline
        Subscriber.durable Subscriber.handle Subscriber.handle_batch Subscriber.when_full
        TaskType.always_fails TaskType.bind_source TaskType.check TaskType.checks_in_run
        TaskType.get_source_file TaskType.run TaskType.short_form TaskType.using
    """,
    "packtrain.model": "Duration Formula Function Settings Text Type",
    "packtrain.executors": """
        Archives DistantWorker Launched Launcher ProcessWorker local_launcher
    """,
    "packtrain.file_changes": "Delete Move get_file_version normalize_path",
    "packtrain.temporary": "TemporaryDirectory",
    "packtrain.cli.attending": "",
    "packtrain.cli.options": "",
    "packtrain.cli.output": "",
    "packtrain_flow": "append_to_workbook",
    "packtrain_flow.task": "",
    "packtrain.errors": "UnresolvedValueError",
    "packtrain_sql.errors": "DatabaseError RejectedRowError",
    "packtrain_ssis.tsql": "refusal_of",
}
DOCUMENTED_KEYWORDS = {
    "packtrain:Runtime": "state resources subscribers keep_history",
    "packtrain:Runtime.run": "target name",
    "packtrain:Runtime.resume": "id target done redo",
    "packtrain:Runtime.validate": "target name offline",
    "packtrain:Runtime.runs": "limit",
    "packtrain:Runtime.history": "id follow",
    "packtrain:Daemon": "state max_runs grace keep_history",
    "packtrain:Context.connection": "name writes autocommit",
    "packtrain:Context.stage_file": "path append",
}
DOCUMENTED_ATTRIBUTES = {
    "packtrain:Context": "attempt folder log parameters path redirection resources run_id variables",
    "packtrain:Result": "id status duration error variables tasks",
}
SESSION_METHODS = """
    begin_attempt close_cursor create_table end_attempt execute execute_each fetch insert lock_table
    open_cursor query_schema quote quote_table table_schema upsert
"""


@pytest.mark.parametrize("module", DOCUMENTED_NAMES)
def test_documented_names_resolve(module):
    assert inspect.ismodule(resolve_name(module))
    for name in DOCUMENTED_NAMES[module].split():
        resolve_name(f"{module}:{name}")


@pytest.mark.parametrize("function", DOCUMENTED_KEYWORDS)
def test_documented_keywords_are_accepted(function):
    parameters = inspect.signature(resolve_name(function)).parameters
    assert set(DOCUMENTED_KEYWORDS[function].split()) <= parameters.keys()


@pytest.mark.parametrize("class_name", DOCUMENTED_ATTRIBUTES)
def test_documented_attributes_are_declared(class_name):
    annotations = inspect.get_annotations(resolve_name(class_name))
    assert set(DOCUMENTED_ATTRIBUTES[class_name].split()) <= annotations.keys()


async def test_documented_session_methods_exist(project_directory):
    project_directory.write(
        "steps.py",
        f"""
        async def check(ctx):
            async with ctx.connection("dw") as session:
                for name in {SESSION_METHODS.split()}:
                    assert callable(getattr(session, name))
        """,
    )
    await project_directory.expect_success(
        '{connections: {dw: "sqlite:///dw.db"}, tasks: {t: {python: "steps:check"}}}'
    )
