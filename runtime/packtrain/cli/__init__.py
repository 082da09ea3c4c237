"""The `packtrain` command."""

import gc

from packtrain.cli import signals
lazy from packtrain.cli.group import commands

# Far above Python's default, because plugins are still to be imported when collection resumes.
_GC_THRESHOLD = 150_000


def main() -> None:
    """Run the command in `sys.argv`, and exit with its code."""
    signals.install_startup_handler()
    # Imports create many objects and no garbage. Without this tuning, which `group` ends once the
    # command is imported, a cold start takes 16% more CPU time (3% more instructions).
    gc.disable()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        commands(prog_name="packtrain")
    except SystemExit as error:
        exit_code = error.code if isinstance(error.code, int) else 1
        signals.install_shutdown_handler(exit_code)
        raise
    finally:
        gc.freeze()  # skips the collection at interpreter shutdown
