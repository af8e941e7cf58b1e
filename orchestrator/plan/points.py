"""Settles a request for the nodes that will run it."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import Unfit
from ..records.group import Group
from ..records.point import Point
from . import collplan
from .collschema import CollectiveConfig
from .opplan import blank_case, plan_operator
from .opschema import OpConfig
from .parse import AnyConfig
from .request import Ask, Request
from .resolve import resolve, sketch
from .schema import Config
from .seating import Allocation


def settle(request: Request, allocation: Allocation) -> list[Point]:
    """A point that cannot run here is one to skip, unless that goes for all of them."""
    points = [settle_one(ask, allocation) for ask in request.asks]
    if all(point.skip for point in points):
        raise Unfit(points[0].skip)
    return points


def settle_one(ask: Ask, allocation: Allocation) -> Point:
    config = ask.config
    point = Point(
        arguments=ask.arguments,
        groups=(),
        timeout_s=config.timeout_s,
        compile_timeout_s=config.compile_timeout_s,
        peak_tflops=config.peak_tflops,
        peak_gb_per_s=config.peak_gb_per_s if isinstance(config, OpConfig) else None,
    )
    try:
        if isinstance(config, OpConfig):
            operator = plan_operator(config, allocation.machine)
            return replace(point, groups=operator.groups, notes=operator.notes)
        if isinstance(config, CollectiveConfig):
            plan = collplan.plan_collective(config, allocation)
            groups = tuple(Group(case, None) for case in plan.cases)
            return replace(point, groups=groups, shared_device=plan.shared_device)
        model = resolve(config, allocation)
        groups = (Group(model.case, None),)
        return replace(
            point, groups=groups, warnings=model.warnings, shared_device=model.shared_device
        )
    except Unfit as fault:
        if isinstance(config, CollectiveConfig):
            case = collplan.sketch(config, allocation)
        else:
            case = (
                blank_case(config) if isinstance(config, OpConfig) else sketch(config, allocation)
            )
        return replace(point, groups=(Group(case, None),), skip=str(fault))


def settled_config(request: Request, allocation: Allocation) -> AnyConfig:
    """The config of a run of one point, which gives the same cases again."""
    config = request.shared
    if isinstance(config, Config):
        return resolve(config, allocation).config
    if isinstance(config, CollectiveConfig):
        return collplan.plan_collective(config, allocation).config
    return plan_operator(config, allocation.machine).config


def idle_note(points: Sequence[Point], allocation: Allocation) -> list[str]:
    cases = {(p.case.device == "cuda", p.case.processes) for p in points if not p.skip}
    used = max((allocation.seats(*case)[-1].member + 1 for case in cases), default=0)
    size, noun = len(allocation.members), "processes" if allocation.one_each else "nodes"
    return [f"No case needs more than {used} of the {size} {noun}."] if 0 < used < size else []
