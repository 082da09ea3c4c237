import asyncio
from functools import partial

from timing import SIZE, WORKLOAD, measure_seconds, run_many

from packtrain import Child, Foreach, Package, Runtime, Subscriber, Task


async def do_nothing(ctx):
    pass


def build_chain(action, length):
    tasks = {f"t{n}": Task(action, after=[f"t{n - 1}"] if n else []) for n in range(length)}
    return Package(name="chain", tasks=tasks)


def build():
    if WORKLOAD == "fan_out":
        tasks = {f"t{n}": Task(do_nothing) for n in range(SIZE)}
        return Package(name="fan", tasks=tasks | {"join": Task(do_nothing, after=list(tasks))})
    if WORKLOAD == "signals":
        loop = Foreach(items=list(range(SIZE)), tasks={"receive": Task(wait={"signal": "ready"})})
        return Package(name="receiver", tasks={"each": Task(loop)})
    if WORKLOAD.endswith("children"):
        executor = "process" if WORKLOAD == "process_children" else "coroutine"
        child = Package(name="child", tasks={"t": Task(do_nothing)})
        return build_chain(Child(child, executor=executor), SIZE)
    return build_chain(do_nothing, 3 if WORKLOAD == "small_runs" else SIZE)


class Commits(Subscriber):
    """Gets the same batches as the journal, which commits each."""

    durable = True
    count: int = 0

    async def handle(self, event):
        pass

    async def handle_batch(self, events):
        self.count += 1


async def main():
    package, commits = build(), Commits()
    subscribers = [commits] if WORKLOAD == "syncs" else []
    async with Runtime(state="state.db", subscribers=subscribers) as runtime:

        async def run():
            (await runtime.run(package)).raise_for_status()

        async def send_and_receive():
            receiver = asyncio.create_task(run())
            for number in range(SIZE):
                await runtime.send_signal("ready", {"number": number})
            await receiver

        if WORKLOAD == "signals":
            await measure_seconds(send_and_receive)
        elif WORKLOAD == "syncs":
            await run()
            print((commits.count - 1) / SIZE)  # less the one that starts the run
        else:
            await measure_seconds(partial(run_many, run) if WORKLOAD == "small_runs" else run)


asyncio.run(main())
