"""What runs where."""

from argparse import Namespace
from collections import Counter

from rich.console import Console
from rich.table import Table

from .inputs import make_feeds
from .sessions import Progress, Report, read_model, traced
from .surgery import graphs


def run(arguments: Namespace, _: Progress) -> Report:
    model = read_model(arguments.model)
    feeds = make_feeds(model, arguments)
    operators = {node.name or node.output[0]: node.op_type for graph in graphs(model.graph) for node in graph.node}
    del model
    with traced(arguments.model, dict(arguments.option)) as (session, read_events):
        session.run(None, feeds)
        events = read_events()

    def of(category: str) -> list[Report]:
        return [{"name": event["name"], **event["args"]} for event in events if event["cat"] == category]

    declined: dict[str, Report] = {}
    for node in {node["name"]: node for node in of("declined")}.values():
        group = declined.setdefault(node["reason"], {"reason": node["reason"], "remedy": node["remedy"], "nodes": []})
        group["nodes"].append({"name": node["name"], "operator": node["operator"]})

    steps = dict.fromkeys((step["operation"], *step["nodes"]) for step in of("step") if len(step["nodes"]) > 1)
    fusions = Counter((kernel, *(operators.get(node, "(rewritten)") for node in nodes)) for kernel, *nodes in steps)
    return {
        "ok": not (arguments.strict and declined),
        "inputs": {name: list(value.shape) for name, value in feeds.items()},
        "partitions": of("partition"),
        "kernels": len(of("step")),
        "gpu_round_trips": sum(copy["name"] == "from the GPU" for copy in of("copy")),
        "fusions": [{"operation": kernel, "of": nodes, "count": n} for (kernel, *nodes), n in fusions.most_common()],
        "declined": list(declined.values()),
    }


def _counted(names: list[str]) -> str:
    return ", ".join(f"{count} {name}" if count > 1 else name for name, count in Counter(names).items())


def show(report: Report, console: Console) -> None:
    shapes = ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in list(report["inputs"].items())[:4])
    console.print(f"Inputs: {shapes}{', ...' * (len(report['inputs']) > 4)}")
    console.print(f"One run: {report['kernels']} kernels, {report['gpu_round_trips']} round trips to a GPU")
    partitions = Table("Partition", "Nodes", "Segments", "Host steps")
    for number, part in enumerate(report["partitions"], 1):
        partitions.add_row(str(number), str(part["nodes"]), str(part["segments"]), "\n".join(part["host_steps"]))
    fusions = Table("Count", "Fused into", "From")
    for fusion in report["fusions"]:
        fusions.add_row(str(fusion["count"]), fusion["operation"], _counted(fusion["of"]))
    console.print(*(table for table in (partitions, fusions) if table.rows))
    for group in report["declined"]:
        console.print(f"Declined: {group['reason']}", style="bold yellow")
        for node in group["nodes"]:
            console.print(f"  {node['operator']} node {node['name']!r}")
        console.print(f"  Remedy: {group['remedy']}")
    if not report["declined"]:
        console.print("No node is declined.", style="green")
