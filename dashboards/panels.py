"""The few kinds of panel that the dashboards are made of, and the settings that they share."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    timeseries,
)
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from queries import REPLICA, level, of, series

Queries = Mapping[str, str]
"""Maps each legend to its query. The replica's name is put before the legend."""
Steps = Sequence[tuple[float, str]]
"""Thresholds: each colour applies from its value upwards."""
Panel = bargauge.Panel | stat.Panel | statetimeline.Panel | timeseries.Panel
_P = TypeVar("_P", bargauge.Panel, stat.Panel, statetimeline.Panel, timeseries.Panel)

_SOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")
_REPLICA_NAME = "{{engine}} at {{instance}}"
SERVICE_NAME = "{{model}} {{namespace}}"
_TAG = "sglang-watchdog"
# From best to worst, since a timeline shows the worst state of each step.
_STATES = {
    "healthy": "green",
    "busy": "blue",
    "suspect": "yellow",
    "starting": "purple",
    "down": "dark-orange",
    "wedged": "red",
}


def _choice(name: str, label: str, among: str) -> dashboard.QueryVariable:
    """Every dashboard has the same variables, so that a link can carry any choice to any other."""
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(_SOURCE)
        .query(f"label_values({among}, {name})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def board(name: str, description: str, rows: Mapping[str, Sequence[Panel]]) -> model.Dashboard:
    """A dashboard with the shared variables, links and restart annotations."""
    restarted = "1000 * " + level("last_restart_timestamp_seconds", how="max")
    builder = (
        dashboard.Dashboard(f"SGLang watchdog / {name}")
        .uid(f"{_TAG}-{name.split()[-1].lower()}")
        .description(description)
        .tags([_TAG])
        .time("now-3h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_choice("engine", "Engine", "sglang_watchdog_engine_state"))
        .with_variable(
            _choice("instance", "Watchdog", 'sglang_watchdog_engine_state{engine=~"$engine"}')
        )
        .link(
            dashboard.DashboardLink("SGLang watchdog")
            .type(model.DashboardLinkType.DASHBOARDS)
            .tags([_TAG])
            .keep_time(True)
            .include_vars(True)
        )
        .annotation(
            dashboard.AnnotationQuery()
            .name("Restarts")
            .datasource(_SOURCE)
            .icon_color("red")
            .expr(f"{restarted} > $__from")
            .use_value_for_time(True)
            .title_format(f"Restart of {_REPLICA_NAME}")
            .tag_keys("engine,instance")
        )
    )
    ids = iter(range(1, 1000))
    for title, panels in rows.items():
        builder.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            builder.with_panel(panel.id(next(ids)))
    return builder.build()


def leading_to(name: str, panel: _P) -> _P:
    """A click on one of the panel's series opens the named dashboard for that replica."""
    replica = "var-engine=${__field.labels.engine}&var-instance=${__field.labels.instance}"
    url = f"/d/{_TAG}-{name}?{replica}&${{datasource:queryparam}}&${{__url_time_range}}"
    link = dashboard.DashboardLink(f"This replica's {name}").type(model.DashboardLinkType.LINK)
    return panel.data_links([link.url(url)])


def number(
    title: str,
    description: str,
    query: str,
    unit: str = "short",
    steps: Steps = (),
    legend: str = "",
) -> stat.Panel:
    """One figure for each replica or service, for now or for the whole time range."""
    panel = _fill(stat.Panel(), title, description, {legend: query}, unit, instant=True)
    return _as_figure(panel, unit, steps)


def count(title: str, description: str, query: str, steps: Steps = ()) -> stat.Panel:
    """How many there are in the whole fleet. Unlike a share, a count hides no replica."""
    panel = _fill(stat.Panel(), title, description, {}, "short")
    return _as_figure(
        panel.with_target(_target(0, title, f"sum({query})").instant()), "short", steps
    )


def _as_figure(panel: stat.Panel, unit: str, steps: Steps) -> stat.Panel:
    return (
        panel.span(4)
        .height(4)
        .decimals(1 if unit == "percentunit" else 0)
        .graph_mode(style.BigValueGraphMode.NONE)
        .reduce_options(_last_value())
        .thresholds(_thresholds("green" if steps else "text", steps))
        .mappings([_no_traffic()])
    )


def current(title: str, description: str, legend: str, query: str) -> stat.Panel:
    """Shows the legend of the series that the query returns now, instead of its value."""
    panel = _fill(stat.Panel(), title, description, {legend: query}, "none", instant=True)
    for state, colour in _STATES.items():
        panel.override_by_regexp(f".*: {state}", [_fixed(colour)])
    return (
        panel.span(4)
        .height(4)
        .text_mode(style.BigValueTextMode.NAME)
        .color_mode(style.BigValueColorMode.BACKGROUND)
        .graph_mode(style.BigValueGraphMode.NONE)
        .reduce_options(_last_value())
        .thresholds(_thresholds("transparent", ()))
    )


def graph(
    title: str,
    description: str,
    queries: Queries,
    unit: str,
    *,
    width: int = 12,
    stacked: bool = False,
    signed: bool = False,
    colours: Mapping[str, str] | None = None,
) -> timeseries.Panel:
    panel = (
        _fill(timeseries.Panel(), title, description, queries, unit)
        .span(width)
        .height(8)
        .fill_opacity(60 if stacked else 10)
        .legend(_legend().show_legend(True))
        .tooltip(
            common.VizTooltipOptions()
            .mode(style.TooltipDisplayMode.MULTI)
            .sort(style.SortOrder.DESCENDING)
        )
    )
    if not signed:
        panel.min(0)
    if stacked:
        panel.stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))
    if unit == "percentunit":
        panel.axis_soft_max(0.05)  # Otherwise a line of zeros gets an axis up to 10,000%.
    for name, colour in (colours or {}).items():
        panel.override_by_regexp(f".*: {name}", [_fixed(colour)])
    return panel


def bars(
    title: str, description: str, queries: Queries, unit: str, steps: Steps = ()
) -> bargauge.Panel:
    """A bar for each series, over the whole time range."""
    return (
        _fill(bargauge.Panel(), title, description, queries, unit, instant=True)
        .span(12)
        .height(8)
        .min(0)
        .decimals(1 if unit == "percentunit" else 0)
        .display_name("${__field.displayName}")  # Otherwise a lone bar has no name.
        .orientation(style.VizOrientation.HORIZONTAL)
        .display_mode(style.BarGaugeDisplayMode.BASIC)
        .reduce_options(_last_value())
        .thresholds(_thresholds("green" if steps else "blue", steps))
        .mappings([_no_traffic()])
    )


def timeline(
    title: str, description: str, metric: str, by: str = "", legend: str = ""
) -> statetimeline.Panel:
    """A coloured band of states for each replica, and each value of the label `by`."""
    codes = {state: code for code, state in enumerate(_STATES, 1)}
    # The plain series fills the steps that are shorter than the scrape interval.
    terms = (
        f"{code} * (max_over_time({one}[$__interval]) or {one})"
        for state, code in codes.items()
        for one in [series(metric, of(state=state))]
    )
    query = f"max by ({REPLICA}{by and ', '}{by}) (\n  " + "\n  or ".join(terms) + "\n) > 0"
    names = {
        str(code): model.ValueMappingResult(text=state, color=_STATES[state], index=code)
        for state, code in codes.items()
    }
    return (
        _fill(statetimeline.Panel(), title, description, {legend: query}, "none")
        .span(24)
        .height(7)
        .mappings([model.ValueMap(names)])
        # With the default colour scheme, Grafana shows threshold ranges instead of state names.
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text"))
        .merge_values(True)
        .legend(_legend().show_legend(True))
    )


def _fill(
    panel: _P, title: str, description: str, queries: Queries, unit: str, *, instant: bool = False
) -> _P:
    panel.title(title).description(description).unit(unit).datasource(_SOURCE)
    for index, (legend, query) in enumerate(queries.items()):
        # The series of a service, and the watchdog's own, have no engine and name themselves.
        parts = (
            [legend]
            if "{{instance}}" in legend or SERVICE_NAME in legend
            else [_REPLICA_NAME, legend]
        )
        target = _target(index, ": ".join(filter(None, parts)), query)
        panel.with_target(target.instant() if instant else target.range())
    return panel


def _target(index: int, legend: str, query: str) -> prometheus.Dataquery:
    target = prometheus.Dataquery().ref_id(chr(ord("A") + index)).datasource(_SOURCE)
    return target.expr(query).legend_format(legend)


def _legend() -> common.VizLegendOptions:
    return (
        common.VizLegendOptions()
        .display_mode(style.LegendDisplayMode.LIST)
        .placement(style.LegendPlacement.BOTTOM)
    )


def _last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["last"])


def _thresholds(base: str, steps: Steps) -> dashboard.ThresholdsConfig:
    return (
        dashboard.ThresholdsConfig()
        .mode(model.ThresholdsMode.ABSOLUTE)
        .steps([model.Threshold(None, base), *(model.Threshold(*step) for step in steps)])
    )


def _fixed(colour: str) -> model.DynamicConfigValue:
    return model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})


def _no_traffic() -> model.SpecialValueMap:
    """With no responses a share is NaN. Show that as "no traffic"."""
    shown = model.ValueMappingResult(text="no traffic", color="text")
    return model.SpecialValueMap(
        model.DashboardSpecialValueMapOptions(model.SpecialValueMatch.NULL_AND_NAN, shown)
    )
