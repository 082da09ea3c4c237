"""Runs a package. It knows no storage, terminal or SQL, and reports only by events."""

from packtrain.engine.execution import Execution
from packtrain.engine.ledger.record import TaskRecord
from packtrain.engine.ledger.run_ledger import Ledger
from packtrain.engine.run_state import RunOptions
from packtrain.engine.validation.validator import Validator

__all__ = ["Execution", "Ledger", "RunOptions", "TaskRecord", "Validator"]
