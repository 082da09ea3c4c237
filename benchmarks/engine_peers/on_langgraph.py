"""The blocking SqliteSaver, which is its faster one, with each step stored before the next."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from typing import TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from timing import AT_ONCE, SIZE, WORKLOAD, measure_seconds


class State(TypedDict):
    n: int


def do_nothing(state):
    return {}


def build_cycle(node, times):
    """Build a cycle of one `node`, which is much faster than `times` distinct nodes."""
    graph = StateGraph(State)
    graph.add_node("step", node)
    graph.add_edge(START, "step")
    graph.add_conditional_edges("step", lambda state: "step" if state["n"] < times else END)
    return graph


def build_chain(length):
    graph, names = StateGraph(State), [f"t{n}" for n in range(length)]
    for name in names:
        graph.add_node(name, do_nothing)
    for first, second in pairwise([START, *names, END]):
        graph.add_edge(first, second)
    return graph


def build():
    if WORKLOAD == "chain":
        return build_cycle(lambda state: {"n": state["n"] + 1}, SIZE)
    if WORKLOAD == "children":
        child = build_chain(1).compile()
        return build_cycle(lambda state: {"n": child.invoke(state)["n"] + 1}, SIZE)
    if WORKLOAD != "fan_out":
        return build_chain(3)
    graph = StateGraph(State)
    graph.add_node("work", do_nothing)
    graph.add_node("join", do_nothing)
    graph.add_conditional_edges(START, lambda state: [Send("work", state) for _ in range(SIZE)])
    graph.add_edge("work", "join")
    return graph


connection = sqlite3.connect("state.db", check_same_thread=False)
connection.execute("PRAGMA journal_mode = WAL")
connection.execute("PRAGMA synchronous = FULL")
graph, threads = build().compile(checkpointer=SqliteSaver(connection)), count()


def run(_=None):
    settings = {"configurable": {"thread_id": str(next(threads))}, "recursion_limit": 10 * SIZE}
    graph.invoke({"n": 0}, settings, durability="sync")


async def run_once():
    if WORKLOAD != "small_runs":
        return run()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(run, range(SIZE)))


asyncio.run(measure_seconds(run_once))
