"""Loading the package that a `package` task refers to."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from packtrain.contracts import DefinitionLoader
from packtrain.errors import PacktrainError, TaskError
from packtrain.model import Child, Package, Project

type ReferenceSetting = Literal["file", "catalog", "name"]


class ChildReference(NamedTuple):
    """The `setting` by which a task names its child, and its `value`. A file's is resolved."""

    setting: ReferenceSetting
    value: str | Path


def get_reference_setting(child: Child) -> ReferenceSetting:
    """Return the setting that names `child`, which is not defined inline."""
    if child.file is not None:
        return "file"
    if child.catalog is not None:
        return "catalog"
    return "name"


async def load_reference(
    library: DefinitionLoader,
    project: Project,
    reference: ChildReference,
    password: str | None = None,
) -> tuple[Project, Package]:
    """Return the package that `reference` means in `project`, and the project that it is in."""
    match reference.setting:
        case "file":
            file = Path(reference.value)
            file_project, package = await library.load_package_file(file, password)
            if project.is_confined and not file_project.is_confined:
                raise TaskError(f"{file} is not an SSIS package, so a trial run cannot call it")
            if file_project.package_folder == project.package_folder:
                return project, package
            return file_project, package
        case "catalog":
            project_name, _, package_name = str(reference.value).rpartition("/")
            if not project_name:
                raise TaskError(f"'{package_name}' must be written as project/package")
            deployed = await library.load_deployed_project(project_name)
            return deployed, await library.load_package(deployed, package_name, password)
        case "name":
            return project, await library.load_package(project, str(reference.value), password)


async def load_child(
    library: DefinitionLoader, project: Project, child: Child
) -> tuple[Project, Package] | None:
    """Load `child` without a run. Return None if its reference is computed, or if it fails."""
    if child.package is not None:
        return project, child.package
    setting = get_reference_setting(child)
    value = getattr(child, setting)
    if not isinstance(value, str):
        return None
    if setting == "file":
        value = project.folder / value
    with suppress(PacktrainError):  # validation reports it
        return await load_reference(library, project, ChildReference(setting, value))
    return None
