"""An assessment in words and tables, for the terminal and the page, and as JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from offline_eval.analysis.comparison import LOGGER
from offline_eval.display import Block, Table, json_safe, measurement, number, percent
from offline_eval.estimators.estimate import named_notes, some_of, values_table
from offline_eval.report.assessment import Assessment, Row
from offline_eval.version import __version__

if TYPE_CHECKING:
    from offline_eval.analysis.distribution import ReturnDistribution

TAIL = 0.05  # Risk is that of the worst twentieth of the episodes.


def summary(study: Assessment, bounds: Mapping[str, float], *, risk: bool) -> list[Block]:
    """All that the terminal shows. `bounds` holds the guaranteed lower bounds, if any."""
    paired = study.by_default and len(study.names) > 1
    notes = note_items(study)
    return [
        study.logger.setting + (". All the intervals hold at once." * study.simultaneous),
        values(study),
        *(study.comparison.difference_tables() if paired else ()),
        _bounds_table(study, bounds) if bounds else "",
        risk_table(study.distributions(list(study.leading))) if risk else "",
        "Notes" * bool(notes),
        *notes,
        "Checks",
        *check_items(study),
    ]


def ranked_rows(study: Assessment) -> list[Row]:
    """The rows, best policy first, and then the logging policy's."""
    rank = {name: place for place, name in enumerate(study.leading)}
    rows = sorted(study.rows, key=lambda row: rank[row.name])
    return [*rows, Row(LOGGER, study.logger.estimator, study.logger)]


def values(study: Assessment) -> Table:
    cells = [
        (row.name, row.estimator, *(row.estimate.cells() if row.estimate else ("refused", "", "")))
        for row in ranked_rows(study)
    ]
    return values_table(cells, study.problem.confidence)


def note_items(study: Assessment) -> list[Block]:
    """The problem's notes once, then each row's own notes or its refusal."""
    shared, several = study.problem.notes, len(study.estimators) > 1
    return [f"- {note}" for note in shared] + named_notes(
        (
            f"{row.name} ({row.estimator})" if several else row.name,
            [x for x in row.estimate.notes if x not in shared] if row.estimate else [row.refusal],
        )
        for row in ranked_rows(study)
    )


def check_items(study: Assessment) -> list[Block]:
    """Each check once if all the policies agree on it; or else, those that it finds fault with."""
    items: list[Block] = []
    names = list(study.leading)
    for checks in zip(*(study.diagnostics[name].checks for name in names), strict=True):
        if len(set(checks)) == 1:
            items.append(f"- {checks[0]}")
            continue
        named = list(zip(names, checks, strict=True))
        if fine := [name for name, check in named if check.ok]:
            which = "every policy" if len(fine) == len(names) else some_of(fine)
            items.append(f"- {checks[0].name} (fine) for {which}.")
        items += named_notes((name, [str(check)]) for name, check in named if not check.ok)
    return items


def risk_table(distributions: Mapping[str, ReturnDistribution]) -> Table:
    """How bad an episode can get: the spread of returns, their low quantile and their CVaR."""
    rows = []
    for name, distribution in distributions.items():
        risk = _risk(distribution)
        for measure, title in (
            ("std", "standard deviation"),
            ("quantile", f"{percent(TAIL)} quantile"),
            ("cvar", f"CVaR (worst {percent(TAIL)})"),
        ):
            value, _, ends = measurement(risk[measure], math.nan, risk[f"{measure}_interval"])
            rows.append((name, title, value, ends))
    return Table(("policy", "return", "value", "interval"), rows, "<<>>")


def as_dict(study: Assessment, bounds: Mapping[str, float], *, risk: bool) -> dict[str, Any]:
    """The same for programs. "policies" has an entry for each policy and estimator, in order."""
    problem, paired = study.problem, study.by_default and len(study.names) > 1
    compared = study.comparison.to_dict() if paired else {}
    extras: dict[str, dict[str, Any]] = {name: {} for name in study.names}
    for name, bound in bounds.items():
        extras[name]["lower_bound"] = bound
    for name, distribution in study.distributions(study.names).items() if risk else ():
        extras[name]["risk"] = _risk(distribution)
    contents = {
        "policies": [_entry(row) | extras[row.name] for row in study.rows],
        "logger": study.logger,
        "horizon": problem.horizon,
        "gamma": problem.gamma,
        "confidence": problem.confidence,
        "simultaneous": study.simultaneous,
        "n_episodes": problem.data.n_episodes,
        "ranking": list(study.leading),
        "differences": compared.get("differences", []),
        "improvements": compared.get("improvements", []),
        "diagnostics": [
            {"name": name, "ok": own.ok, "checks": own.checks, "weak_pairs": own.weak_pairs}
            for name, own in study.diagnostics.items()
        ],
        "version": __version__,
    }
    return dict(json_safe(contents))


def _entry(row: Row) -> dict[str, Any]:
    blank = {"value": None, "stderr": None, "interval": [None, None], "estimator": row.estimator}
    answer = row.estimate.to_dict() if row.estimate else blank
    return {"name": row.name, **answer, "refused": row.refusal or None}


def _risk(distribution: ReturnDistribution) -> dict[str, Any]:
    return {
        "alpha": TAIL,
        "std": math.sqrt(distribution.variance),
        "std_interval": tuple(map(math.sqrt, distribution.variance_interval)),
        "quantile": distribution.quantile(TAIL),
        "quantile_interval": distribution.quantile_interval(TAIL),
        "cvar": distribution.cvar(TAIL),
        "cvar_interval": distribution.cvar_interval(TAIL),
        "grid_error": distribution.grid_error,
    }


def _bounds_table(study: Assessment, bounds: Mapping[str, float]) -> Table:
    title = f"guaranteed lower bound ({percent(study.problem.confidence)}, each alone)"
    return Table(("policy", title), [(x, number(bounds[x])) for x in study.leading], "<>")
