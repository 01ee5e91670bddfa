"""The cluster's machines, and how many workers of what size go on them."""

import itertools
import math
from dataclasses import dataclass

import ray

from ttft.errors import InputError

PLACEMENT_S = 60.0


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    address: str
    region: str
    cpus: int
    gpus: int


def live_nodes() -> list[Node]:
    """Without those that offer no CPU, as a head often does."""
    nodes = []
    for each in ray.nodes():  # type: ignore[no-untyped-call]
        labels = each.get("Labels") or {}
        address = each["NodeManagerAddress"]
        region = labels.get("region") or labels.get("ray.io/availability-region") or address
        cpus, gpus = (int(each["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        if each["Alive"] and cpus:
            nodes.append(Node(each["NodeID"], address, region, cpus, gpus))
    if not nodes:
        raise InputError("No machine of the Ray cluster offers a CPU.")
    return sorted(nodes, key=lambda node: (node.region, node.address))


def across_regions(nodes: list[Node], workers: int) -> list[Node]:
    """Regions take turns, and so do the machines of each."""
    by_region = itertools.groupby(nodes, lambda node: node.region)
    regions = [itertools.cycle(list(own)) for _, own in by_region]
    return [next(region) for region in itertools.islice(itertools.cycle(regions), workers)]


def cpus_each(nodes: list[Node], workers: int, wanted: int | None) -> int:
    """By default, the most that lets all the workers fit."""
    sizes = [wanted] if wanted else range(max(node.cpus for node in nodes), 0, -1)
    for size in sizes:
        if sum(node.cpus // size for node in nodes) >= workers:
            return size
    offered = " + ".join(str(node.cpus) for node in nodes)
    raise InputError(
        f"{workers} workers of {wanted or 1} CPUs each don't fit the cluster's {offered} CPUs. "
        "Ask for fewer workers or --threads."
    )


def gpu_share(nodes: list[Node], workers: int) -> float:
    """Of one GPU, for each worker."""
    gpus = sum(node.gpus for node in nodes)
    return math.floor(100 / math.ceil(workers / gpus)) / 100 if gpus else 0.0
