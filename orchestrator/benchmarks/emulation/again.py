"""A stored emulation, with the forecast for another network."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...errors import RequestError
from ...results.metrics import METRICS
from ...results.records import RankResult, Result
from ...results.timeline import Message
from ...settings.network import Network
from ..model.training_time import with_training_time
from . import network as networks
from .forecast import OF_THE_NETWORK, with_forecast


def forecast_again(
    record: Result,
    network: Network,
    words: Sequence[str] = (),
    given: Mapping[str, float | None] | None = None,
) -> Result:
    """`words` gave `network`. `given` has train_tokens and gpu_hour_price, where they change."""
    case, old, given = record.case, record.summary, given or {}
    tokens = given.get("train_tokens", old.train_tokens)
    price = given.get("gpu_hour_price", tokens and old.gpu_hour_price)
    if price and not tokens:
        raise RequestError("gpu_hour_price needs train_tokens.")
    if tokens and case.phase != "train":
        raise RequestError(f"train_tokens is for phase=train, not for phase={case.phase}.")
    training = {"train_tokens": tokens, "gpu_hour_price": price}
    words = [*words, *(f"{key}={own:.15g}" for key, own in training.items() if own)]
    keys, typed = [*keys_of(words), *training], keys_of(record.arguments or ())
    anew = "network" in keys or networks.is_described(type(network)()) or bool(network.results)
    stored = None if anew else case.emulation
    nulls = [key for key, own in vars(network).items() if own is None and f"network.{key}" in keys]
    if stored and stored["network"] and "network.node_gb_per_s" in {*typed} - {*keys}:
        # The stored network does not say which of its values were typed.
        network = replace(network, node_gb_per_s=stored["network"].get("node_gb_per_s"))
    emulation = networks.describe(network, case.device, case.world_size, stored, nulls)
    if emulation["network"] is None:
        raise RequestError(
            "The emulation has no network. Add a preset, such as network=h100_ib400."
        )
    case = case.replace(emulation=emulation)
    dropped = tuple(f"{key}=" for key in keys)
    dropped += ("network",) if anew else ()
    arguments = [own for own in record.arguments or () if not own.lstrip("+").startswith(dropped)]
    forecasts = [name for name in METRICS if name.startswith("forecast_")]
    result = record.replace(
        id=case.id,
        case=case,
        arguments=[*arguments, *words],
        ranks=[_on_nodes_of(emulation["ranks_per_node"], rank) for rank in record.ranks],
        summary=old.replace(**dict.fromkeys([*forecasts, *training])),
        warnings=[],
        warning_codes=[],
    )
    # What was said of the stored measurements holds as long as they do.
    outdated = OF_THE_NETWORK + (networks.OF_THE_RESULTS if anew else ())
    kept = (notice for notice in record.notices if notice.code not in outdated)
    result = result.warned(*kept, *networks.warnings(network, case.device))
    return with_training_time(with_forecast(result, old.peak_tflops), tokens, price)


def keys_of(words: Sequence[str]) -> list[str]:
    return [word.lstrip("+").partition("=")[0] for word in words]


def _on_nodes_of(per_node: int, rank: RankResult) -> RankResult:
    """An emulated rank is the first of its stage, and so of each of its groups."""
    rows = [
        own | {"nodes": Message("", own["ranks"], own["stride"], rank.rank, 0).nodes(per_node)}
        for own in rank.collectives or ()
    ]
    return rank.replace(collectives=rows)
