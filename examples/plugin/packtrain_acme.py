"""A task type and a subscriber. The entry points in pyproject.toml are all that connects them."""

from pathlib import Path

from packtrain import Context, Subscriber, TaskError, TaskType
from packtrain.events import Event, TaskFinished


class Greet(TaskType):
    """Logs a greeting."""

    who: str

    async def check(self, ctx: Context) -> None:
        if not self.who.strip():
            raise TaskError("there is nobody to greet")

    async def run(self, ctx: Context) -> None:
        ctx.log.info(f"Hello, {self.who}!")


class Timings(Subscriber):
    """Adds a line to a file for each task that ends."""

    file: Path

    async def handle(self, event: Event) -> None:
        if isinstance(event, TaskFinished):
            with self.file.open("a", encoding="utf-8") as timings:
                timings.write(f"{event.path}\t{event.status}\t{event.duration:.3f}\n")
