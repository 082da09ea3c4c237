"""Strict mypy must accept this program, and it must run."""

import asyncio
from datetime import timedelta
from pathlib import Path

from packtrain import Child, Context, Expr, For, Foreach, Package, Project, Runtime, Sequence, Task
from packtrain.steps import Derive, Filter, Join, Read, Write
from packtrain.tasks import Flow, Log, Set, Sql, Wait


async def count_orders(ctx: Context) -> None:
    async with ctx.connection("dw") as session:
        result = await session.execute("SELECT count(*) FROM orders")
    ctx.variables["order_count"] = result.values[0][0]


load = Flow(
    {
        "regions": Read(rows=[{"id": 1, "region": "north"}]),
        "orders": Read(file=Path("orders.csv"), columns={"id": "int"}, on_error="fail"),
        "joined": Join(with_="regions", keys="id"),
        "totals": Derive({"total": "id * 2"}, input="joined"),
        "positive": Filter(when="total > 0"),
        "plain": {"select": ["id", "total"]},
        "save": Write(connection="dw", table=Expr('"ord" + "ers"'), create=True),
    }
)
child = Package("child", tasks={"note": Task(log="child")})
package = Package(
    name="typed",
    connections={"dw": "sqlite:///dw.db"},
    variables={"order_count": 0, "index": 0},
    tasks={
        "load": Task(load, retries=2, timeout=timedelta(minutes=1)),
        "count": Task(count_orders, after="load", delay_validation=True),
        "index": Task(
            Sql(connection="dw", query="CREATE INDEX by_id ON orders (id)"),
            after=[{"task": "count", "when": lambda ctx: ctx.variables["order_count"]}],
            delay_validation=True,
        ),
        "group": Task(Sequence({"pause": Task(Wait(duration="1ms")), "call": Task(Child(child))})),
        "each": Task(
            Foreach(items=[1], as_="item", tasks={"note": Task(Log(message=Expr("@item")))})
        ),
        "loop": Task(For(while_="@index < 1", tasks={"step": Task(Set({"index": "@index + 1"}))})),
        "keys": Task(wait={"duration": 0}, handlers={"error": {"tasks": {"note": {"log": "x"}}}}),
    },
)
project = Project("shop", packages=[package], pools={"dw": 1}, jobs={"nightly": "typed"})


async def main() -> None:
    async with Runtime() as runtime:
        result = await runtime.run(project, "nightly")
    result.raise_for_status()
    print(result.variables["order_count"], result.tasks["load"].counts["save"])


asyncio.run(main())
