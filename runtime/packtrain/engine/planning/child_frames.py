"""Preparing the call of a child package, for execution and for validation."""

from functools import partial
from pathlib import Path

from packtrain.contracts import Executor
from packtrain.engine.frame import Frame, PackageScope
from packtrain.engine.planning.child_loader import (
    ChildReference,
    get_reference_setting,
    load_reference,
)
from packtrain.engine.planning.source_files import CHILD_REFERENCE_KEY, get_effective_file
from packtrain.engine.scope import evaluation
from packtrain.engine.scope.parameters import Arguments, bind_parameters, create_package_scope
from packtrain.engine.values.variable_cell import Value
from packtrain.errors import TaskError, UnresolvedValueError
from packtrain.model import Child, Computed, Package, Project
from packtrain.model.base.template import iter_deferred

IN_PROCESS_EXECUTOR = "coroutine"


async def create_child_package_frame(child: Child, frame: Frame) -> Frame:
    """Load `child` for the calling task `frame`, and return its frame with bound parameters."""
    project, package = await _load_package(child, frame)
    arguments = await _evaluate_arguments(child, frame)
    caller_scope = frame.package
    if project is caller_scope.project:
        scope = PackageScope(package, project, caller_scope.project_parameters)
        scope.project_frame = caller_scope.project_frame
    else:
        scope = await create_package_scope(frame.run, project, package, {})
    scope.caller = frame
    scope.depth = caller_scope.depth + 1
    scope.worker = caller_scope.worker
    path = f"{frame.path}/{package.name}"
    frame_class = type(frame)
    child_frame = frame_class(frame.run, scope, package, "child", package.name, path, frame)
    await bind_parameters(child_frame, package.parameters, arguments, scope.parameters)
    return child_frame


async def load_executor(child: Child, frame: Frame) -> Executor:
    """Return the executor that `child` names, with the project's settings for it."""
    library = frame.run.library
    executor_type = await library.load_executor_type(child.executor)
    raw_settings = frame.package.project.executors.get(child.executor)
    settings = await evaluation.evaluate_tree(frame.package.project_frame, raw_settings)
    try:
        return library.get_shared_executor(
            evaluation.build_settings(executor_type, settings.content)
        )
    except TaskError as error:
        raise TaskError(f"executors.{child.executor} of the project: {error}") from None


def check_transaction(child: Child, executor: Executor, child_frame: Frame) -> None:
    """Raise if `child_frame` would join a transaction that `executor` cannot share."""
    transaction = child_frame.parent and child_frame.parent.transaction
    joins = child_frame.definition.transaction != "not_supported"
    if transaction and joins and not executor.joins_transactions:
        raise TaskError(
            f"a child under executor: {child.executor} cannot join the transaction of "
            f"{transaction.path}; declare the transaction inside the child, or set "
            "transaction: not_supported on this task"
        )


async def _load_package(child: Child, frame: Frame) -> tuple[Project, Package]:
    project = frame.package.project
    if child.package is not None:
        return project, child.package
    password = await evaluation.evaluate_setting(frame, child.password)
    frame.run.secrets.add(password)
    reference = await _evaluate_reference(child, frame)
    if reference.setting == "name" and project.source is None:
        package = _find_calling_package(frame, reference.value)
        if package:
            return project, package
    return await load_reference(frame.run.library, project, reference, password)


def _find_calling_package(frame: Frame, name: str | Path) -> Package | None:
    """Return the caller `name` in the same project. It may have been loaded with options."""
    caller: Frame | None = frame
    while caller and caller.package.project is frame.package.project:
        if caller.package.definition.name == name:
            return caller.package.definition
        caller = caller.package.caller
    return None


async def _evaluate_reference(child: Child, frame: Frame) -> ChildReference:
    """A computed value is recorded, so that a resume can check that child for edits."""
    setting = get_reference_setting(child)
    raw_value = getattr(child, setting)
    value = str(await evaluation.evaluate_setting(frame, raw_value))
    if isinstance(raw_value, Computed):
        evaluation.record_decision(frame, CHILD_REFERENCE_KEY, Value([setting, value]))
    if setting != "file":
        return ChildReference(setting, value)
    project = frame.package.project
    file = frame.run.get_locator(project).locate(value)
    if project.deployment:
        file = await frame.run.threads.run(get_effective_file, project, file)
    return ChildReference(setting, file)


async def _evaluate_arguments(child: Child, frame: Frame) -> Arguments:
    arguments: dict[str, Value | None] = {}
    for name, tree in child.parameters.items():
        if not any(iter_deferred(tree)):
            arguments[name] = Value(tree)
            continue
        key = evaluation.create_decision_key(f"binding {name}", tree)
        compute = partial(evaluation.evaluate_tree, frame, tree)
        try:
            arguments[name] = await evaluation.get_or_record_decision(
                frame, key, compute, replay_secrets=False
            )
        except UnresolvedValueError:
            arguments[name] = None
    return arguments
