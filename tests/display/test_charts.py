"""A crowded chart loses markers, and not its outliers."""

from orchestrator.display.charts import View, chart, log_axis, points


def test_an_outlier_keeps_its_marker_its_text_and_its_bar():
    x, y = [1 + n / 1e4 for n in range(5000)], [1 + n % 97 / 1e3 for n in range(5000)]
    y[1234] = 50
    bars = {"error_y": {"array": list(range(5000))}}
    traces = [
        points(x, y, ([str(n)] for n in range(5000)), mode="markers", **bars),
        points(x, y, []),
    ]
    (view,) = chart("a", "A", "", [View("", traces, {"yaxis": log_axis("y")})]).views
    cloud, line = view.data
    at = cloud["y"].index(50)
    assert 20 < len(cloud["x"]) <= 250 and "one point stands for" in view.caption
    assert (cloud["x"][at], cloud["hovertext"][at], cloud["error_y"]["array"][at]) == (
        x[1234],
        "1234",
        1234,
    )
    assert 50 in line["y"] and line["x"] == sorted(line["x"])
