"""Small actions for packages under test."""


async def fail(ctx):
    raise RuntimeError("broken")


def create_call_recorder():
    """An action that notes the name of each task that it runs as."""

    async def call_recorder(ctx):
        call_recorder.names.append(ctx.path.rpartition("/")[2])
        call_recorder.paths.append(ctx.path.partition("/")[2])

    def create_failing_action(times, when=lambda ctx: True):
        left = [times]

        async def fail_initially(ctx):
            await call_recorder(ctx)
            if left[0] and when(ctx):
                left[0] -= 1
                raise RuntimeError("not yet")

        return fail_initially

    call_recorder.names = []
    call_recorder.paths = []
    call_recorder.create_failing_action = create_failing_action
    return call_recorder


def get_statuses(result):
    return {path.partition("/")[2]: task.status for path, task in result.tasks.items()}
