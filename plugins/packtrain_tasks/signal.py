"""The `signal` task."""

from collections.abc import Mapping
from typing import Any

from packtrain import Context, TaskType
from packtrain.model.signals import SignalName


class Signal(TaskType):
    """Sends a signal when the work that the task belongs to commits."""

    short_form = "name"

    name: SignalName
    payload: Mapping[str, Any] | None = None
    key: str | None = None
    """A signal is ignored if an earlier one had the same `name` and `key`."""

    @classmethod
    def get_sent_signals(cls, raw_settings: Any) -> list[str]:
        name = getattr(raw_settings, "name", raw_settings)
        if isinstance(raw_settings, dict):
            name = raw_settings.get("name")
        return [name] if isinstance(name, str) else []

    async def run(self, ctx: Context) -> None:
        await ctx.send_signal(self.name, self.payload, key=self.key)
