"""The parts of `commit_protocol.py`: generated projects, injected faults, and attempts."""
