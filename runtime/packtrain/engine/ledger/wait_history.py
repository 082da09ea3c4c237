"""The waits of a run that have not ended, and the attempts that a resume continues for them."""

from packtrain.events import OpenAttempt, WaitStarted


class WaitHistory:
    """A part of the `Ledger`. A wait stays open if its run is suspended, interrupted or killed."""

    def __init__(self) -> None:
        self.open_waits: dict[str, WaitStarted] = {}
        """By path."""
        self.continued_attempts: dict[str, OpenAttempt] = {}
        """By path. Each frame removes its own when it starts."""

    def continue_attempts(self) -> None:
        """Make the frames around each open wait keep their attempt number and their deadline."""
        self.continued_attempts = {}
        for wait in self.open_waits.values():
            own_attempt, *outer_attempts = wait.attempts
            # The stored wait enforces its own deadline, after it has looked for an outcome.
            self.continued_attempts[wait.path] = own_attempt._replace(deadline=None)
            self.continued_attempts |= {attempt.path: attempt for attempt in outer_attempts}
