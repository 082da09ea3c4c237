"""Strict mypy must report each line that ends with an error code, and no other."""

from packtrain import Context, Foreach, Package, Project, Runtime, Task
from packtrain.events import RunFinished, TaskFinished
from packtrain.steps import Read, Write
from packtrain.tasks import Http, Sql


async def query(ctx: Context, runtime: Runtime) -> None:
    async with ctx.connection("dw") as session:
        await session.exec("SELECT 1")  # attr-defined
    await runtime.run("load.yaml", paramters={})  # call-arg


Task(log="a", retrys=3)  # call-arg
Task(log="a", timeout=[1])  # arg-type
Task(log="a", transaction="requires")  # arg-type
Task(wait=object())  # arg-type
Task(sql={"conection": "dw", "query": "SELECT 1"})  # arg-type
Task(flow={"orders": {"read": {"fiel": "a.csv"}}})  # dict-item
Task(5)  # arg-type
Package("load", task={})  # call-arg
Project("shop", pools={"dw": "two"})  # dict-item
Foreach(items=[1], paralel=2)  # call-arg
Sql(query="SELECT 1")  # call-arg
Http(url="https://example.com", method="FETCH")  # arg-type
Read(fiel="a.csv")  # call-arg
Write(connection="dw", table="orders", mode="merge")  # arg-type


async def record_task(event: TaskFinished) -> None: ...


Runtime().subscribe(record_task, TaskFinished)
Runtime().subscribe(record_task, RunFinished)  # arg-type
