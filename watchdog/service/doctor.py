"""Gathers `doctor`'s findings, on a configuration or on the watchdog that is running."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from ..checks.health.assessment import FAILED_STATES
from ..checks.health.facts import RemoteHost
from ..checks.health.probes.workers import Workers
from ..common.errors import UserError
from ..engine.topology import Topology
from ..forensics.doctor.flag_checks import Check, Findings, Level
from ..forensics.doctor.live_checks import Examination, examine
from ..forensics.doctor.probe_check import PROBES_OFF, check_audits, check_probes, corruptions
from ..recovery.errors import RestartError
from ..recovery.history import stored_load_time
from ..recovery.restarters.base import Restarter
from ..recovery.restarters.selection import build_restarter
from ..recovery.settings import RestartSettings
from ..store.reader import Store
from ..store.records import Incident
from .config.model import Config
from .config.proofs import stored_proofs
from .fleet.link import FleetLink
from .placements import presumed_topology

_NO_RESTART_FIX = "Give --restart-command, or fill in the `restart` section."
_FLEET_FIX = (
    "Put `run --take-port` before the router and each engine, with one admin_token. "
    "Delete an engine that is gone for good from the router's /workers."
)
_MAX_NAMED = 8
_NO_WORKER_FIX = (
    "A restart cannot cover a host without a worker. Use `run --take-port` with one token on every "
    "host, and with --nnodes in its command and not in a script. Under `serve`, list each "
    "`sglang-watchdog worker` in `workers`."
)


class RunningFacts(NamedTuple):
    """What only a running watchdog knows. The mappings go by the engines' names."""

    state_dir: Path
    topology: Topology
    restarters: Mapping[str, Restarter | None]
    why_not_probed: Mapping[str, str | None]
    why_not_audited: Mapping[str, str | None]
    open_incidents: Sequence[Incident]
    workers: Mapping[str, Workers]
    fleet: Mapping[str, FleetLink]


async def examine_setup(
    config: Config, timeout: float, running: RunningFacts | None = None
) -> Findings:
    state = running.state_dir if running else config.own_state_dir
    topology = running.topology if running else presumed_topology(config, state)
    proofs = stored_proofs(config, state)
    examined: dict[str, Examination] = {}
    # Routers come last, since their findings name the versions of the other engines.
    for engine in sorted(config.engines, key=lambda engine: engine.name in topology.routers):
        if engine.upstream is None:
            raise UserError("give --admin, --upstream, or a --config that names the engine's URL")
        key = engine.api_key.get_secret_value() if engine.api_key else None
        behind = {name: examined[name].version for name in topology.behind(engine.name)}
        for each in running.fleet[engine.name].behind.typical if running else ():
            version = each.description.version if each.description else None
            behind[f"{each.role} engines like {each.name}"] = version
        load_time = stored_load_time(state, engine.name)
        examined[engine.name] = await examine(
            engine.upstream, key, engine.role, timeout, behind, load_time, proofs
        )
    found = corruptions(running.open_incidents if running else _stored(config, state))
    for engine in config.engines:
        name, checks = engine.name, examined[engine.name].checks
        workers = running.workers[name] if running else Workers(engine, float, monotonic)
        if not running:
            workers.tls = config.tls
            await workers.look(examined[name].layout)
        checks += _check_hosts(workers.hosts(monotonic()))
        if running:
            checks += _check_fleet(running.fleet[name], topology, name)
        if running and config.probes_enabled:
            checks.append(check_probes(name, running.why_not_probed, topology))
        if running and config.audits_enabled and topology.reads_responses(name):
            checks += check_audits(name, running.why_not_audited, topology)
        if running:
            checks.append(await _check_restarter(running.restarters[name], _NO_RESTART_FIX))
        else:
            checks.append(await check_restart(engine.restart))
        found += [(name, check) for check in checks]
    return found + [(None, check) for check in _check_settings(config)]


def _check_hosts(hosts: Sequence[RemoteHost]) -> list[Check]:
    problems = dict.fromkeys(filter(None, (host.missing or host.blocks for host in hosts)))
    if hosts and not problems:
        names = ", ".join(host.name for host in hosts)
        return [Check("workers", Level.OK, f"Each other host has a worker that answers: {names}.")]
    return [Check("workers", Level.ERROR, problem, _NO_WORKER_FIX) for problem in problems]


def _check_fleet(link: FleetLink, topology: Topology, name: str) -> list[Check]:
    if link.discovers:
        return _check_members(link.discovery.status(), link.discovery.notes())
    if routers := ", ".join(each.name for each in link.reporting.routers):
        return [Check("fleet", Level.OK, f"It reports to the watchdog before {routers}.")]
    if topology.engines[name].role.is_disaggregated and not topology.routers_of(name):
        summary = "No router's watchdog asks for it, so no request is held while it restarts."
        return [Check("fleet", Level.WARNING, summary, _FLEET_FIX)]
    return []


def _check_members(members: Sequence[Mapping[str, Any]], notes: Sequence[str]) -> list[Check]:
    notes = notes if notes or members else ["It gives no list of its engines at /workers."]
    checks = [Check("fleet", Level.WARNING, note, _FLEET_FIX) for note in notes]
    for each in [each for each in members if each["state"] in FAILED_STATES][:_MAX_NAMED]:
        summary = f"{each['name']} behind it is {each['state']}. {each['reason']}"
        checks.append(Check("fleet", Level.WARNING, summary, "Look at `status` on its host."))
    summary = f"Each of the {len(members)} engines that it lists reports through a watchdog."
    return checks or [Check("fleet", Level.OK, summary)]


def check_membership(status: Mapping[str, object]) -> Check:
    if status["ready"]:
        return Check("worker", Level.OK, f"{status['summary']} `doctor` there checks the engine.")
    return Check("worker", Level.ERROR, str(status["summary"]), _NO_WORKER_FIX)


def _stored(config: Config, state_dir: Path) -> list[Incident]:
    """The open incidents that a watchdog with this state directory has for these engines."""
    urls = {engine.upstream for engine in config.engines}
    with suppress(UserError), Store.open(state_dir) as store:
        epochs = [e for e in map(store.epoch_at, store.engines()) if e and e.upstream in urls]
        names = {name for epoch in epochs for name in (epoch.engine, *epoch.behind)}
        return [each for each in store.incidents(only_open=True) if each.engine in names]
    return []


async def check_restart(settings: RestartSettings) -> Check:
    """Find out whether a restart would be allowed, without making one."""
    hint = "If a watchdog already runs this engine, examine that with `doctor --admin ADDRESS`."
    return await _check_restarter(build_restarter(settings, Path()), f"{_NO_RESTART_FIX} {hint}")


async def _check_restarter(restarter: Restarter | None, fix: str) -> Check:
    if restarter is None:
        summary = "Restart: these settings give no way to restart, so a wedge is only reported."
        return Check("restart", Level.WARNING, summary, fix)
    try:
        return Check("restart", Level.OK, f"Restart: {await restarter.check()}.")
    except RestartError as error:
        return Check("restart", Level.ERROR, f"Restart: {error}.", error.fix)


def _check_settings(config: Config) -> list[Check]:
    checks = [] if config.probes_enabled else [PROBES_OFF]
    for warning in config.access_warnings():
        checks.append(Check("admin", Level.WARNING, f"Admin listener: {warning}."))
    if config.recovery.dry_run:
        summary = "Recovery is a dry run, so no engine is restarted."
        checks.append(Check("dry_run", Level.WARNING, summary, "Unset recovery.dry_run."))
    if names := ", ".join(config.all_paging.named_receivers()):
        level, summary, fix = Level.OK, f"Pages go to {names}; `test-page` tries them.", ""
    else:
        level, summary = Level.WARNING, "No receiver is configured, so nobody is paged."
        fix = "Give --webhook or paging.receivers, unless Prometheus pages by the shipped rules."
    return [*checks, Check("receivers", level, summary, fix)]
