"""Reads the GPUs now and then while the engine is healthy, and closely during a stall."""

from ..assessment import State
from .launch import Launch

_STEADY_INTERVAL = 30.0
_FAULT_INTERVAL = 15.0
_FIRST_READINGS = 10
"""This many readings are taken quickly when a launch first has traffic, for the baseline."""


async def poll(launch: Launch) -> float:
    watch, sampler, facts = launch.context.gpus, launch.sampler, launch.facts
    interval, began = launch.context.settings().poll_interval, launch.context.now()
    await watch.follow_kernel_log()
    if sampler.since is not None:
        faults = began - launch.faults_read_at >= _FAULT_INTERVAL and facts.has_served
        await watch.read()
        if faults:  # These queries are slower, and must not hold up the first reading.
            launch.faults_read_at = began
            await watch.read(faults=True)
        interval = sampler.interval
    elif launch.assessment.state is State.HEALTHY:
        worked_at = max(facts.output_at, *(rank.worked_at for rank in facts.ranks.values()))
        learning = began - worked_at < interval and launch.gpu_readings < _FIRST_READINGS
        if began - launch.gpus_read_at >= (2 * interval if learning else _STEADY_INTERVAL):
            launch.gpus_read_at = began
            launch.gpu_readings += learning
            gpus = await watch.read()
            if launch.assessment.stalled_for < interval:
                watch.learn(gpus)
    facts.gpu_faults = watch.faults(launch.rank_pids())
    return interval if sampler.since is not None else interval / 2
