"""The `approval` task."""

from packtrain import Context, TaskError, TaskType
from packtrain.model import Text


class Approval(TaskType):
    """Waits until a person answers `message`, and fails if they reject it."""

    short_form = "message"

    message: Text = "Continue?"
    notify: str | None = None
    """The project's notification through which the request is sent."""

    async def check(self, ctx: Context) -> None:
        await ctx.check_wait(notify=self.notify)

    async def run(self, ctx: Context) -> None:
        decision = await ctx.wait_for_approval(self.message, notify=self.notify)
        if not decision.is_approved:
            raise TaskError(f"rejected: {decision.comment}" if decision.comment else "rejected")
