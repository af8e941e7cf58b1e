"""How long a whole training would take at a case's throughput, and what it would cost."""

from ...results.records import Result
from ...results.warnings import warning

NO_RATE = warning(
    "training_time_unknown",
    "train_tokens had no effect: it needs tokens/s on devices of their own, or a forecast of them.",
)


def with_training_time(result: Result, tokens: float | None, price: float | None) -> Result:
    if tokens is None or result.status != "ok":
        return result
    summary = result.summary.replace(train_tokens=tokens, gpu_hour_price=price)
    rate = summary.forecast_tokens_per_s or summary.tokens_per_s
    if not rate or result.shared_device:
        return result.replace(summary=summary).warned(NO_RATE)
    hours = tokens / rate / 3600
    gpu_hours = hours * result.case.world_size
    summary = summary.replace(
        forecast_days=hours / 24,
        forecast_gpu_hours=gpu_hours,
        forecast_cost=price and price * gpu_hours,
    )
    return result.replace(summary=summary)
