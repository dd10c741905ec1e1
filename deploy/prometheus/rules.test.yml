# promtool test rules deploy/prometheus/rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 30s

tests:
  - name: a wedge fires with its reason, outlasts a missed scrape, and resolves
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="main", kind="wedge"}
        values: 0 0 1 1 stale 1 1 0x10
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="other", kind="wedge"}
        values: 0x17
      - series: sglang_watchdog_wedges_total{instance="gpu1:30081", engine="main", reason="ranks_out_of_step"}
        values: 0 0 1x15
      - series: sglang_watchdog_wedges_total{instance="gpu1:30081", engine="main", reason="no_progress"}
        values: 4x17
    alert_rule_test:
      - {eval_time: 30s, alertname: SGLangEngineWedged}
      - eval_time: 1m
        alertname: SGLangEngineWedged
        exp_alerts: &wedged
          - exp_labels: {instance: "gpu1:30081", engine: main, kind: wedge, severity: critical}
            exp_annotations:
              summary: main at gpu1:30081 is wedged
              description: >-
                It stopped making progress (ranks_out_of_step).
                The status page at gpu1:30081 has the evidence and the action taken.
              runbook_url: http://gpu1:30081/runbook#wedge
      - {eval_time: 2m, alertname: SGLangEngineWedged, exp_alerts: *wedged}
      - {eval_time: 2m, alertname: SGLangEngineDown}
      - {eval_time: 5m, alertname: SGLangEngineWedged}

  - name: a fault behind a router fires once, for the engine at fault and with its own reason
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="decode", kind="wedge"}
        values: 0 0 1x30
      - series: sglang_watchdog_wedges_total{instance="gpu1:30081", engine="decode", reason="peer_stuck"}
        values: 0 2x31
      - series: sglang_watchdog_wedges_total{instance="gpu1:30081", engine="decode", reason="scheduler_stalled"}
        values: 0 0 1x30
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="router", kind="wedge"}
        values: 0x32
      - series: sglang_watchdog_engine_state{instance="gpu1:30081", engine="router", state="wedged"}
        values: 0 0 1x30
      - series: sglang_watchdog_wedges_total{instance="gpu1:30081", engine="router", reason="peer_stuck"}
        values: 0 0 1+1x30
    alert_rule_test:
      - eval_time: 2m
        alertname: SGLangEngineWedged
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: decode, kind: wedge, severity: critical}
            exp_annotations:
              summary: decode at gpu1:30081 is wedged
              description: >-
                It stopped making progress (scheduler_stalled).
                The status page at gpu1:30081 has the evidence and the action taken.
              runbook_url: http://gpu1:30081/runbook#wedge
      - {eval_time: 15m, alertname: SGLangRestartLoop}

  - name: an incident that opens and resolves between two scrapes still fires
    interval: 15s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="main", kind="wedge"}
        values: 0x20
      - series: sglang_watchdog_incidents_total{instance="gpu1:30081", engine="main", kind="wedge"}
        values: 0x6 1x13
    alert_rule_test:
      - eval_time: 2m
        alertname: SGLangEngineWedged
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: main, kind: wedge, severity: critical}
            exp_annotations:
              summary: main at gpu1:30081 is wedged
              description: >-
                It stopped making progress.
                The status page at gpu1:30081 has the evidence and the action taken.
              runbook_url: http://gpu1:30081/runbook#wedge
      - {eval_time: 4m, alertname: SGLangEngineWedged}

  - name: the watchdog's own restart, which resets its counters, fires nothing
    interval: 15s
    input_series:
      - series: sglang_watchdog_incidents_total{instance="gpu1:30081", engine="main", kind="wedge"}
        values: 7x6 stale 0x40
    alert_rule_test:
      - {eval_time: 2m, alertname: SGLangEngineWedged}
      - {eval_time: 10m, alertname: SGLangRestartLoop}

  - name: down fires and resolves
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="main", kind="down"}
        values: 0 0 1x4 0x10
    alert_rule_test:
      - {eval_time: 30s, alertname: SGLangEngineDown}
      - eval_time: 1m
        alertname: SGLangEngineDown
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: main, kind: down, severity: critical}
            exp_annotations:
              summary: main at gpu1:30081 is down
              description: >-
                Its process or port is gone.
                The status page at gpu1:30081 has the evidence and the action taken.
              runbook_url: http://gpu1:30081/runbook#down
      - {eval_time: 1m, alertname: SGLangEngineWedged}
      - {eval_time: 5m, alertname: SGLangEngineDown}

  - name: a spike fires with its share, and a high share without an incident does not
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="main", kind="leak_spike"}
        values: 0 0 1x4 0x10
      - series: sglang_watchdog_spike_window_bad_ratio{instance="gpu1:30081", engine="main", requests="tools"}
        values: 0.5 0.5 0.15x4 0x10
      - series: sglang_watchdog_spike_window_bad_ratio{instance="gpu1:30081", engine="main", requests="all"}
        values: 0.01x17
    alert_rule_test:
      - {eval_time: 30s, alertname: SGLangLeakSpike}
      - eval_time: 1m
        alertname: SGLangLeakSpike
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: main, kind: leak_spike, severity: warning}
            exp_annotations:
              summary: main at gpu1:30081 gives many bad responses
              description: >-
                Up to 15% of recent responses are bad.
                The status page at gpu1:30081 has the causes and examples.
              runbook_url: http://gpu1:30081/runbook#leak_spike
      - {eval_time: 5m, alertname: SGLangLeakSpike}

  - name: a corruption fires until the spike that joined it has ended too, and that spike never does
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="prefill", kind="corruption"}
        values: 0 0 1x6 0x20
      - series: sglang_watchdog_open_pages{instance="gpu1:30081", engine="prefill", kind="corruption"}
        values: 0 0 1x14 0x12
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="router", kind="leak_spike"}
        values: 0x3 1x12 0x12
      - series: sglang_watchdog_incidents_total{instance="gpu1:30081", engine="router", kind="leak_spike"}
        values: 0x3 1x25
      - series: sglang_watchdog_open_pages{instance="gpu1:30081", engine="router", kind="leak_spike"}
        values: 0x29
      - series: sglang_watchdog_opened_pages_total{instance="gpu1:30081", engine="router", kind="leak_spike"}
        values: 0x29
    alert_rule_test:
      - {eval_time: 30s, alertname: SGLangCorruption}
      - eval_time: 1m
        alertname: SGLangCorruption
        exp_alerts: &corrupt
          - exp_labels: {instance: "gpu1:30081", engine: prefill, kind: corruption, severity: error}
            exp_annotations:
              summary: prefill at gpu1:30081 returns wrong data
              description: >-
                Its answers may be wrong although they look sound.
                The status page at gpu1:30081 says where, and what is in force.
              runbook_url: http://gpu1:30081/runbook#corruption
      - {eval_time: 2m, alertname: SGLangLeakSpike}
      - {eval_time: 7m, alertname: SGLangLeakSpike}
      - {eval_time: 7m, alertname: SGLangCorruption, exp_alerts: *corrupt}
      - {eval_time: 10m, alertname: SGLangCorruption}

  - name: a corruption that opens and resolves between two scrapes still fires
    interval: 15s
    input_series:
      - series: sglang_watchdog_open_pages{instance="gpu1:30081", engine="prefill", kind="corruption"}
        values: 0x20
      - series: sglang_watchdog_opened_pages_total{instance="gpu1:30081", engine="prefill", kind="corruption"}
        values: 0x6 1x13
    alert_rule_test:
      - {eval_time: 2m, alertname: SGLangCorruption, exp_alerts: *corrupt}
      - {eval_time: 4m, alertname: SGLangCorruption}

  - name: a corruption that joins a spike is named in the spike's alert, and fires none of its own
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="router", kind="leak_spike"}
        values: 0 0 1x4 0x20
      - series: sglang_watchdog_open_pages{instance="gpu1:30081", engine="router", kind="leak_spike"}
        values: 0 0 1x12 0x12
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="prefill", kind="corruption"}
        values: 0x3 1x10 0x12
      - series: sglang_watchdog_incidents_total{instance="gpu1:30081", engine="prefill", kind="corruption"}
        values: 0x3 1x23
      - series: sglang_watchdog_open_pages{instance="gpu1:30081", engine="prefill", kind="corruption"}
        values: 0x27
    alert_rule_test:
      - {eval_time: 2m, alertname: SGLangCorruption}
      - eval_time: 6m
        alertname: SGLangLeakSpike
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: router, kind: leak_spike, severity: warning}
            exp_annotations:
              summary: router at gpu1:30081 gives many bad responses
              description: >-
                Probes or audits find wrong data on prefill.
                The status page at gpu1:30081 has the causes and examples.
              runbook_url: http://gpu1:30081/runbook#leak_spike
      - {eval_time: 10m, alertname: SGLangLeakSpike}

  - name: of two replicas with one name only the degraded one fires, with its own figures
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_pages{instance="gpu1:30081", engine="sglang", kind="degraded"}
        values: 0 0 1x8 0x10
      - series: sglang_watchdog_failed_ratio{instance="gpu1:30081", engine="sglang"}
        values: 0 0 0.2x3 0x15
      - series: sglang_watchdog_slowdown_ratio{instance="gpu1:30081", engine="sglang"}
        values: 1.1x5 10x4 1x10
      - series: sglang_watchdog_open_pages{instance="gpu2:30081", engine="sglang", kind="degraded"}
        values: 0x21
      - series: sglang_watchdog_failed_ratio{instance="gpu2:30081", engine="sglang"}
        values: 0.5x21
    alert_rule_test:
      - {eval_time: 30s, alertname: SGLangDegraded}
      - eval_time: 1m
        alertname: SGLangDegraded
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: sglang, kind: degraded, severity: error}
            exp_annotations:
              summary: sglang at gpu1:30081 serves, but fails or crawls
              description: >-
                20% of recent requests failed.
                It is not restarted for this. The status page at gpu1:30081 has the figures.
              runbook_url: http://gpu1:30081/runbook#degraded
      - eval_time: 4m
        alertname: SGLangDegraded
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: sglang, kind: degraded, severity: error}
            exp_annotations:
              summary: sglang at gpu1:30081 serves, but fails or crawls
              description: >-
                Tokens take 10.0 times as long as usual.
                It is not restarted for this. The status page at gpu1:30081 has the figures.
              runbook_url: http://gpu1:30081/runbook#degraded
      - {eval_time: 8m, alertname: SGLangDegraded}

  - name: a degraded engine that shares another's page fires no alert of its own
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="router", kind="degraded"}
        values: 0 0 1x8
      - series: sglang_watchdog_open_pages{instance="gpu1:30081", engine="router", kind="degraded"}
        values: 0x10
    alert_rule_test:
      - {eval_time: 2m, alertname: SGLangDegraded}

  - name: a router that has lost a replica leaves the alert to the absent watchdog
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_pages{job="sglang-watchdog", instance="r:30081", engine="router", kind="degraded"}
        values: 0 0 1x8
      - series: sglang_watchdog_members_unwatched{job="sglang-watchdog", instance="r:30081", engine="router"}
        values: 0 1x9
      - series: up{job="sglang-watchdog", instance="gpu1:30081"}
        values: 1 0x9
    alert_rule_test:
      - {eval_time: 3m, alertname: SGLangDegraded}

  - name: a pause that keeps clients waiting fires and resolves
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="main", kind="paused"}
        values: 0 0 1x4 0x10
    alert_rule_test:
      - {eval_time: 30s, alertname: SGLangEnginePaused}
      - eval_time: 1m
        alertname: SGLangEnginePaused
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: main, kind: paused, severity: error}
            exp_annotations:
              summary: main at gpu1:30081 is paused, and clients wait
              description: It is not restarted for this. Resume it, or move the traffic.
              runbook_url: http://gpu1:30081/runbook#paused
      - {eval_time: 5m, alertname: SGLangEnginePaused}

  - name: giving up fires and resolves
    interval: 30s
    input_series:
      - series: sglang_watchdog_open_incidents{instance="gpu1:30081", engine="main", kind="gave_up"}
        values: 0 0 1x4 0x10
    alert_rule_test:
      - {eval_time: 30s, alertname: SGLangRecoveryGaveUp}
      - eval_time: 1m
        alertname: SGLangRecoveryGaveUp
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: main, kind: gave_up, severity: critical}
            exp_annotations:
              summary: The watchdog has stopped restarting main at gpu1:30081
              description: Its restarts are used up. The engine stays out until someone acts.
              runbook_url: http://gpu1:30081/runbook#gave_up
      - {eval_time: 5m, alertname: SGLangRecoveryGaveUp}

  - name: three restarts or three crashes are a loop, and two are not
    interval: 1m
    input_series:
      - series: sglang_watchdog_restarts_in_window{instance="gpu1:30081", engine="restarted"}
        values: 0x9 1x9 2x9 3x29 2x40
      - series: sglang_watchdog_incidents_total{instance="gpu1:30081", engine="crashing", kind="down"}
        values: 0x9 1x9 2x9 3x70
      - series: sglang_watchdog_incidents_total{instance="gpu1:30081", engine="twice", kind="wedge"}
        values: 0 1 2x98
      - series: sglang_watchdog_incidents_total{instance="gpu1:30081", engine="twice", kind="leak_spike"}
        values: 0+1x100
    alert_rule_test:
      - {eval_time: 7m, alertname: SGLangRestartLoop}
      - {eval_time: 29m, alertname: SGLangRestartLoop}
      - eval_time: 36m
        alertname: SGLangRestartLoop
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: restarted, severity: warning}
            exp_annotations:
              summary: restarted at gpu1:30081 keeps failing
              description: It has failed or been restarted 3 times lately.
              runbook_url: http://gpu1:30081/runbook#restart_loop
          - exp_labels: {instance: "gpu1:30081", engine: crashing, severity: warning}
            exp_annotations:
              summary: crashing at gpu1:30081 keeps failing
              description: It has failed or been restarted 3 times lately.
              runbook_url: http://gpu1:30081/runbook#restart_loop
      - {eval_time: 90m, alertname: SGLangRestartLoop}

  - name: a watchdog that stays away fires, and one that is upgraded does not
    interval: 30s
    input_series:
      - series: up{job="sglang-watchdog", instance="gpu1:30081"}
        values: 1 1 0x20
      - series: up{job="sglang-watchdog", instance="gpu2:30081"}
        values: 1x4 0 0 1x15
      - series: up{job="node", instance="gpu1:9100"}
        values: 0x22
    alert_rule_test:
      - {eval_time: 2m, alertname: SGLangWatchdogAbsent}
      - eval_time: 4m
        alertname: SGLangWatchdogAbsent
        exp_alerts:
          - exp_labels: {job: sglang-watchdog, instance: "gpu1:30081", severity: critical}
            exp_annotations:
              summary: Prometheus cannot reach the watchdog at gpu1:30081
              description: If it is down, so is the traffic that it relays, and no other alert can fire.
              runbook_url: http://gpu2:30081/runbook#watchdog_absent

  - name: having no watchdog to scrape fires
    interval: 30s
    input_series:
      - series: up{job="sglang-watchdog", instance="gpu1:30081"}
        values: 1x4 stale
    alert_rule_test:
      - {eval_time: 2m, alertname: SGLangWatchdogAbsent}
      - eval_time: 5m
        alertname: SGLangWatchdogAbsent
        exp_alerts:
          - exp_labels: {job: sglang-watchdog, severity: critical}
            exp_annotations:
              summary: Prometheus cannot reach any watchdog
              description: If it is down, so is the traffic that it relays, and no other alert can fire.
              runbook_url: docs/runbook.md#watchdog_absent

  - name: a page that waits or is dropped fires, and one that gets through on a retry does not
    interval: 30s
    input_series:
      - series: sglang_watchdog_outbox_oldest_age_seconds{instance="gpu1:30081", receiver="slack"}
        values: 0+30x20 0x60
      - series: sglang_watchdog_page_deliveries_total{instance="gpu1:30081", receiver="pagerduty", outcome="dropped"}
        values: 0x13 1x67
      - series: sglang_watchdog_outbox_oldest_age_seconds{instance="gpu1:30081", receiver="webhook"}
        values: 0+30x4 0x76
      - series: sglang_watchdog_page_deliveries_total{instance="gpu1:30081", receiver="webhook", outcome="failed"}
        values: 0+1x4 4x76
    alert_rule_test:
      - {eval_time: 4m, alertname: SGLangWatchdogPagingFailing}
      - eval_time: 8m
        alertname: SGLangWatchdogPagingFailing
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", receiver: slack, severity: critical}
            exp_annotations:
              summary: The watchdog at gpu1:30081 cannot page slack
              description: A page has waited for over 5 minutes, or was dropped. An incident may be open.
              runbook_url: http://gpu1:30081/runbook#paging_failing
          - exp_labels: {instance: "gpu1:30081", receiver: pagerduty, severity: critical}
            exp_annotations:
              summary: The watchdog at gpu1:30081 cannot page pagerduty
              description: A page has waited for over 5 minutes, or was dropped. An incident may be open.
              runbook_url: http://gpu1:30081/runbook#paging_failing
      - {eval_time: 30m, alertname: SGLangWatchdogPagingFailing}

  - name: many uninspected responses fire, and neither a small share nor a handful does
    interval: 1m
    input_series:
      - series: sglang_watchdog_responses_not_inspected_total{instance="gpu1:30081", engine="blind", reason="overload"}
        values: 0+30x30
      - series: sglang_watchdog_responses_total{instance="gpu1:30081", engine="blind", verdict="clean"}
        values: 0+70x30
      - series: sglang_watchdog_responses_not_inspected_total{instance="gpu1:30081", engine="busy", reason="overload"}
        values: 0+30x30
      - series: sglang_watchdog_responses_total{instance="gpu1:30081", engine="busy", verdict="clean"}
        values: 0+1000x30
      - series: sglang_watchdog_responses_not_inspected_total{instance="gpu1:30081", engine="quiet", reason="overload"}
        values: 0+0.5x30
      - series: sglang_watchdog_responses_total{instance="gpu1:30081", engine="quiet", verdict="clean"}
        values: 0x30
    alert_rule_test:
      - {eval_time: 5m, alertname: SGLangResponsesNotInspected}
      - eval_time: 25m
        alertname: SGLangResponsesNotInspected
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: blind, severity: warning}
            exp_annotations:
              summary: Over 10% of the responses of blind at gpu1:30081 are not inspected
              description: 300 passed unseen in 10 minutes, so a spike could be missed.
              runbook_url: http://gpu1:30081/runbook#not_inspected

  - name: reads that only miss the cache fire, and a few misses among hits do not
    interval: 1m
    input_series:
      - series: sglang_watchdog_integrity_reads_total{instance="gpu1:30081", engine="blind", source="missed", outcome="sound"}
        values: 0+3x30
      - series: sglang_watchdog_integrity_reads_total{instance="gpu1:30081", engine="blind", source="device", outcome="sound"}
        values: 0x30
      - series: sglang_watchdog_integrity_reads_total{instance="gpu1:30081", engine="main", source="missed", outcome="sound"}
        values: 0+1x30
      - series: sglang_watchdog_integrity_reads_total{instance="gpu1:30081", engine="main", source="host", outcome="sound"}
        values: 0+1x30
    alert_rule_test:
      - {eval_time: 5m, alertname: SGLangCacheNotChecked}
      - eval_time: 25m
        alertname: SGLangCacheNotChecked
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: blind, severity: warning}
            exp_annotations:
              summary: No probe or audit reads the cache of blind at gpu1:30081
              description: They all miss it, so a corrupt cache would go unseen.
              runbook_url: http://gpu1:30081/runbook#cache_not_checked

  - name: refused canaries fire when they last, and a refused key does not fire twice
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_probes_refused{instance="gpu1:30081", engine="main"}
        values: 1x10 0x5 1x30
      - series: sglang_watchdog_engine_key_refused{instance="gpu1:30081", engine="main"}
        values: 0x50
      - series: sglang_watchdog_engine_probes_refused{instance="gpu1:30081", engine="locked"}
        values: 1x50
      - series: sglang_watchdog_engine_key_refused{instance="gpu1:30081", engine="locked"}
        values: 1x50
    alert_rule_test:
      - {eval_time: 12m, alertname: SGLangWatchdogProbesRefused}
      - eval_time: 21m
        alertname: SGLangWatchdogProbesRefused
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: main, severity: warning}
            exp_annotations:
              summary: main at gpu1:30081 answers the watchdog's canaries with errors
              description: That is no wedge, but a wedge could be missed while it lasts.
              runbook_url: http://gpu1:30081/runbook#probe_refused

  - name: a missing worker fires when it lasts, and a crash at once
    interval: 30s
    input_series:
      - series: sglang_watchdog_workers_missing{instance="gpu1:30081", engine="main"}
        values: 1x4 0x15 1x20
      - series: sglang_watchdog_crashes_total{instance="gpu1:30081"}
        values: 0x30 1x10
    alert_rule_test:
      - {eval_time: 7m, alertname: SGLangWatchdogWorkerMissing}
      - {eval_time: 7m, alertname: SGLangWatchdogCrashed}
      - eval_time: 18m
        alertname: SGLangWatchdogWorkerMissing
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: main, severity: warning}
            exp_annotations:
              summary: A host of main at gpu1:30081 has no worker that answers
              description: Its ranks cannot be seen, and a restart would not cover it.
              runbook_url: http://gpu1:30081/runbook#worker_missing
      - eval_time: 18m
        alertname: SGLangWatchdogCrashed
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", severity: warning}
            exp_annotations:
              summary: The watchdog at gpu1:30081 crashed, and was replaced
              description: The engine ran on, but the requests that were open were cut.
              runbook_url: http://gpu1:30081/runbook#watchdog_crashed

  - name: a refused key, a failing disk and a bad config fire only when they last
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_key_refused{instance="gpu1:30081", engine="main"}
        values: 1x4 0x15 1x20
      - series: sglang_watchdog_store_healthy{instance="gpu1:30081"}
        values: 0x4 1x15 0x20
      - series: sglang_watchdog_restart_history_saved{instance="gpu2:30081"}
        values: 0x4 1x15 0x20
      - series: sglang_watchdog_config_reload_success{instance="gpu1:30081"}
        values: 0x4 1x15 0x20
    alert_rule_test:
      - {eval_time: 6m, alertname: SGLangWatchdogKeyRefused}
      - {eval_time: 6m, alertname: SGLangWatchdogStoreFailing}
      - {eval_time: 6m, alertname: SGLangWatchdogReloadFailed}
      - eval_time: 18m
        alertname: SGLangWatchdogKeyRefused
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: main, severity: warning}
            exp_annotations:
              summary: main at gpu1:30081 refuses the watchdog's API key
              description: Heartbeats and canaries fail, so a wedge could be missed.
              runbook_url: http://gpu1:30081/runbook#key_refused
      - eval_time: 18m
        alertname: SGLangWatchdogStoreFailing
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", severity: warning}
            exp_annotations:
              summary: The watchdog at gpu1:30081 cannot write its state
              description: It still relays and pages, but evidence and the restart history are being lost.
              runbook_url: http://gpu1:30081/runbook#store_failing
          - exp_labels: {instance: "gpu2:30081", severity: warning}
            exp_annotations:
              summary: The watchdog at gpu2:30081 cannot write its state
              description: It still relays and pages, but evidence and the restart history are being lost.
              runbook_url: http://gpu2:30081/runbook#store_failing
      - eval_time: 18m
        alertname: SGLangWatchdogReloadFailed
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", severity: warning}
            exp_annotations:
              summary: The watchdog at gpu1:30081 refused its new config
              description: The old one is in force. With this file, the watchdog may not start again.
              runbook_url: http://gpu1:30081/runbook#reload_failed

  - name: a replica at 14% beside one at 0% fires once, although both kinds of request show it
    interval: 1m
    input_series:
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+176x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+86x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+24x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+14x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu2:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+200x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
    alert_rule_test:
      - {eval_time: 5m, alertname: SGLangReplicaWorseThanSiblings}
      - eval_time: 25m
        alertname: SGLangReplicaWorseThanSiblings
        exp_alerts:
          - exp_labels: {instance: "gpu1:30081", engine: sglang, model: m, weights: w, role: regular, severity: warning}
            exp_annotations:
              summary: sglang at gpu1:30081 is worse than its siblings
              description: >-
                Over 15 minutes, 14% of its responses were bad beyond the share
                that the other replicas of m have for like requests.
              runbook_url: http://gpu1:30081/runbook#worse_than_siblings

  - name: replicas of another model, role or namespace are no siblings
    interval: 1m
    input_series:
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+86x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+86x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+14x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+14x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu2:30081", engine="sglang", model="other", weights="w", role="regular"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu3:30081", engine="sglang", model="m", weights="w", role="router"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_responses_total{instance="gpu3:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu3:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_responses_total{instance="gpu3:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu3:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu4:30081", engine="sglang", namespace="staging", model="m", weights="w", role="regular"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_responses_total{instance="gpu4:30081", engine="sglang", namespace="staging", verdict="clean"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu4:30081", engine="sglang", namespace="staging", verdict="clean"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_responses_total{instance="gpu4:30081", engine="sglang", namespace="staging", verdict="leak"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu4:30081", engine="sglang", namespace="staging", verdict="leak"}'}
    alert_rule_test:
      - {eval_time: 25m, alertname: SGLangReplicaWorseThanSiblings}

  - name: a replica that only gets more of the requests with tools is not worse
    interval: 1m
    input_series:
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+920x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+900x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu2:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+1018x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+18x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+2x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+2x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
    alert_rule_test:
      - {eval_time: 25m, alertname: SGLangReplicaWorseThanSiblings}

  - name: a replica with under 100 responses is not judged
    interval: 1m
    input_series:
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+3x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+3x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+3x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+3x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu2:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
    alert_rule_test:
      - {eval_time: 25m, alertname: SGLangReplicaWorseThanSiblings}

  - name: siblings with under 100 responses are no measure
    interval: 1m
    input_series:
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+50x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+50x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+50x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+50x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu2:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+6x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+6x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
    alert_rule_test:
      - {eval_time: 25m, alertname: SGLangReplicaWorseThanSiblings}

  - name: a difference within chance does not fire
    interval: 1m
    input_series:
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+9x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+9x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+1x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+1x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu2:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+10x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+10x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
    alert_rule_test:
      - {eval_time: 25m, alertname: SGLangReplicaWorseThanSiblings}

  - name: a sure difference of under one point does not fire
    interval: 1m
    input_series:
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+9950x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+9950x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+50x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+50x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu2:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+10000x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+10000x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
    alert_rule_test:
      - {eval_time: 25m, alertname: SGLangReplicaWorseThanSiblings}

  - name: a sure difference of less than double does not fire
    interval: 1m
    input_series:
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+8500x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+8500x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+1500x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+1500x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu2:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+9000x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+9000x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+1000x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+1000x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
    alert_rule_test:
      - {eval_time: 25m, alertname: SGLangReplicaWorseThanSiblings}

  - name: responses from before a change of model are not compared
    interval: 1m
    input_series:
      - {values: _x19 1x11, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+86x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+86x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+14x30, series: 'sglang_watchdog_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+14x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu1:30081", engine="sglang", verdict="leak"}'}
      - {values: 1x18 stale, series: 'sglang_watchdog_engine_info{instance="gpu1:30081", engine="sglang", model="old", weights="w", role="regular"}'}
      - {values: 1x30, series: 'sglang_watchdog_engine_info{instance="gpu2:30081", engine="sglang", model="m", weights="w", role="regular"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+100x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="clean"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
      - {values: 0+0x30, series: 'sglang_watchdog_tool_responses_total{instance="gpu2:30081", engine="sglang", verdict="leak"}'}
    alert_rule_test:
      - {eval_time: 25m, alertname: SGLangReplicaWorseThanSiblings}

  - name: failed, uninspected and excused turns are not usable, and a replica's repairs show at its router
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="r", engine="router", model="m", role="router"}
        values: 1x10
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="r", engine="router", result="clean"}
        values: 0+80x10
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="r", engine="router", result="repaired"}
        values: 0+4x10
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="r", engine="router", result="bad"}
        values: 0+1x10
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="r", engine="router", result="failed"}
        values: 0+2x10
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="r", engine="router", result="excused"}
        values: 0+3x10
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="r", engine="router", result="uninspected"}
        values: 0+10x10
      - series: sglang_watchdog_turns_repaired_behind_router_total{job="sglang-watchdog", instance="r", engine="router"}
        values: 0x10
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="a", engine="main", model="m", role="regular"}
        values: 1x10
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="a", engine="main", result="clean"}
        values: 0x10
      - series: sglang_watchdog_turns_repaired_behind_router_total{job="sglang-watchdog", instance="a", engine="main"}
        values: 0+5x10
    promql_expr_test:
      - expr: sum by (repair) (round(100 * service:sglang_watchdog_usable_turns:rate2m / ignoring (repair) group_left () service:sglang_watchdog_turns:rate2m))
        eval_time: 5m
        exp_samples:
          - {labels: '{repair="before"}', value: 75}
          - {labels: '{repair="after"}', value: 84}
      - expr: sum(round(100 * service:sglang_watchdog_errors:ratio5m))
        eval_time: 5m
        exp_samples:
          - {labels: '{}', value: 3}

  - name: no traffic gives no share
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="a", engine="main", model="m", role="regular"}
        values: 1x10
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="a", engine="main", result="clean"}
        values: 7x10
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="a", engine="main", result="failed"}
        values: 0x10
    promql_expr_test:
      - expr: service:sglang_watchdog_errors:ratio5m
        eval_time: 5m
      - expr: sum by (repair) (round(100 * service:sglang_watchdog_usable_turns:rate2m / ignoring (repair) group_left () service:sglang_watchdog_turns:rate2m)) >= 0
        eval_time: 5m

  - name: a replica covers for one that is down, drained, paused or starting, but not for another model
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="a", engine="main", model="m", role="regular"}
        values: 1x12
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="a", engine="main"}
        values: 1 1 0x10
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="b", engine="main", model="m", role="regular"}
        values: 1x12
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="b", engine="main"}
        values: 1x12
      - series: sglang_watchdog_drained{job="sglang-watchdog", instance="b", engine="main"}
        values: 0x3 1 1 0x6
      - series: sglang_watchdog_open_incidents{job="sglang-watchdog", instance="b", engine="main", kind="paused"}
        values: 0x5 1 1 0x4
      - series: sglang_watchdog_engine_state{job="sglang-watchdog", instance="b", engine="main", state="starting"}
        values: 0x7 1 1 0x2
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="c", engine="main", model="other", role="regular"}
        values: 1x12
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="c", engine="main"}
        values: 0x12
      - series: sglang_watchdog_fallback_usable{job="sglang-watchdog", instance="c", engine="main"}
        values: 1x9 0x2
    promql_expr_test:
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 1m
        exp_samples:
          - {labels: '{model="m"}', value: 1}
          - {labels: '{model="other"}', value: 1}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 2m
        exp_samples:
          - {labels: '{model="m"}', value: 0}
          - {labels: '{model="other"}', value: 1}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 3m
        exp_samples:
          - {labels: '{model="m"}', value: 0}
          - {labels: '{model="other"}', value: 1}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 4m
        exp_samples:
          - {labels: '{model="m"}', value: 0}
          - {labels: '{model="other"}', value: 1}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 5m
        exp_samples:
          - {labels: '{model="m"}', value: 1}
          - {labels: '{model="other"}', value: 0}

  - name: a pair is out while its router is, and while its router's watchdog is
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="r", engine="router", model="m", role="router"}
        values: 1x9 stale
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="r", engine="router"}
        values: 1x3 0x3 1 1 stale
      - series: up{job="sglang-watchdog", instance="r"}
        values: 1x9 0x50
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="p", engine="prefill", model="m", role="prefill"}
        values: 1x60
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="p", engine="prefill"}
        values: 1x60
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="d", engine="decode", model="m", role="decode"}
        values: 1x60
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="d", engine="decode"}
        values: 1x3 0 0 1x54
    promql_expr_test:
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 1m
        exp_samples:
          - {labels: '{model="m"}', value: 1}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 2m
        exp_samples:
          - {labels: '{model="m"}', value: 0}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 3m
        exp_samples:
          - {labels: '{model="m"}', value: 0}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 4m
        exp_samples:
          - {labels: '{model="m"}', value: 1}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 29m
        exp_samples:
          - {labels: '{model="m"}', value: 0}
      - expr: sum(300 * service:sglang_watchdog_errors:ratio5m)
        eval_time: 4m30s
        exp_samples:
          - {labels: '{}', value: 120}
    alert_rule_test:
      - {eval_time: 29m, alertname: SGLangErrorBudgetBurn}

  - name: the only pod's successor is time without service while it loads, and a further replica is not
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", namespace="a", instance="old", engine="main", model="m", role="regular"}
        values: 1x3 stale
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", namespace="a", instance="old", engine="main"}
        values: 1x3 stale
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", namespace="a", instance="new", engine="main"}
        values: _x6 1x43 stale
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", namespace="a", instance="new", engine="main", model="m", role="regular"}
        values: _x50 1x10
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", namespace="a", instance="new", engine="main"}
        values: _x6 1x54
      - series: sglang_watchdog_engine_state{job="sglang-watchdog", namespace="a", instance="new", engine="main", state="starting"}
        values: _x6 1x43 0x10
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", namespace="b", instance="one", engine="main", model="n", role="regular"}
        values: 1x60
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", namespace="b", instance="one", engine="main"}
        values: 1x60
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", namespace="b", instance="two", engine="main"}
        values: 1x60
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", namespace="b", instance="two", engine="main"}
        values: 0x60
    promql_expr_test:
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 4m
        exp_samples:
          - {labels: '{model="m"}', value: 0}
          - {labels: '{model="n"}', value: 1}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 24m
        exp_samples:
          - {labels: '{model="m"}', value: 0}
          - {labels: '{model="n"}', value: 1}
      - expr: sum by (model) (service:sglang_watchdog_serving)
        eval_time: 26m
        exp_samples:
          - {labels: '{model="m"}', value: 1}
          - {labels: '{model="n"}', value: 1}

  - name: a fast burn of turns pages after five minutes, and ends with its short window
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="a", engine="main", model="m", role="regular"}
        values: 1x120
      - series: up{job="sglang-watchdog", instance="a"}
        values: 1x120
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="a", engine="main", result="clean"}
        values: 0+8x30 250+10x89
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="a", engine="main", result="failed"}
        values: 0+2x30 60x89
    alert_rule_test:
      - {eval_time: 5m, alertname: SGLangErrorBudgetBurn}
      - eval_time: 12m
        alertname: SGLangErrorBudgetBurn
        exp_alerts:
          - exp_labels: {job: sglang-watchdog, model: m, severity: error}
            exp_annotations:
              summary: m fails its clients, and no incident says why
              description: 20% of the last 30 minutes' turns were unusable. The objective is 99%.
              runbook_url: http://a/runbook#budget_burn
      - {eval_time: 50m, alertname: SGLangErrorBudgetBurn}

  - name: a slow burn pages, but neither a small one, a few failures nor turns that were not inspected
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="a", engine="main", model="m", role="regular"}
        values: 1x60
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="a", engine="main", result="clean"}
        values: 0+92x60
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="a", engine="main", result="bad"}
        values: 0+8x60
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="b", engine="main", model="small", role="regular"}
        values: 1x60
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="b", engine="main", result="clean"}
        values: 0+95x60
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="b", engine="main", result="bad"}
        values: 0+5x60
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="c", engine="main", model="quiet", role="regular"}
        values: 1x60
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="c", engine="main", result="failed"}
        values: 0x20 3x39
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="d", engine="main", model="unseen", role="regular"}
        values: 1x60
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="d", engine="main", result="uninspected"}
        values: 0+50x60
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="d", engine="main", result="excused"}
        values: 0+50x60
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="d", engine="main", result="failed"}
        values: 0+1x60
    alert_rule_test:
      - eval_time: 20m
        alertname: SGLangErrorBudgetBurn
        exp_alerts:
          - exp_labels: {job: sglang-watchdog, model: m, severity: error}
            exp_annotations:
              summary: m fails its clients, and no incident says why
              description: 8% of the last 30 minutes' turns were unusable. The objective is 99%.
              runbook_url: docs/runbook.md#budget_burn

  - name: time without service pages if no incident does
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="a", engine="main", model="m", role="regular"}
        values: 1x60
      - series: up{job="sglang-watchdog", instance="a"}
        values: 1x60
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="a", engine="main"}
        values: 1x60
      - series: sglang_watchdog_drained{job="sglang-watchdog", instance="a", engine="main"}
        values: 0x20 1x39
    alert_rule_test:
      - {eval_time: 20m, alertname: SGLangErrorBudgetBurn}
      - eval_time: 25m
        alertname: SGLangErrorBudgetBurn
        exp_alerts:
          - exp_labels: {job: sglang-watchdog, model: m, severity: error}
            exp_annotations:
              summary: m fails its clients, and no incident says why
              description: It gave no service for 14m 45s of the last 30 minutes. The objective is 99%.
              runbook_url: http://a/runbook#budget_burn

  - name: a wedge of decode pages once, and neither its outage nor its failed turns page again
    interval: 30s
    input_series:
      - series: up{job="sglang-watchdog", instance="r"}
        values: 1x170
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="r", engine="router", model="m", role="router"}
        values: 1x170
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="r", engine="router"}
        values: 1x9 0x59 1x100
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="r", engine="router", result="clean"}
        values: 0+10x9 90x59 100+10x100
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="r", engine="router", result="failed"}
        values: 0x9 10+10x59 600x100
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="p", engine="prefill", model="m", role="prefill"}
        values: 1x170
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="p", engine="prefill"}
        values: 1x9 0x59 1x100
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="d", engine="decode", model="m", role="decode"}
        values: 1x170
      - series: sglang_watchdog_engine_available{job="sglang-watchdog", instance="d", engine="decode"}
        values: 1x9 0x59 1x100
      - series: sglang_watchdog_open_incidents{job="sglang-watchdog", instance="d", engine="decode", kind="wedge"}
        values: 0x9 1x59 0x100
    promql_expr_test:
      - expr: count by (alertname, engine) (last_over_time(ALERTS[85m]))
        eval_time: 85m
        exp_samples:
          - {labels: '{alertname="SGLangEngineWedged", engine="decode"}', value: 1}

  - name: another model's incident hides no burn
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="a", engine="main", model="m", role="regular"}
        values: 1x30
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="a", engine="main", result="clean"}
        values: 0+5x30
      - series: sglang_watchdog_turns_total{job="sglang-watchdog", instance="a", engine="main", result="failed"}
        values: 0+5x30
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="b", engine="main", model="other", role="regular"}
        values: 1x30
      - series: sglang_watchdog_open_incidents{job="sglang-watchdog", instance="b", engine="main", kind="down"}
        values: 1x30
    alert_rule_test:
      - eval_time: 12m
        alertname: SGLangErrorBudgetBurn
        exp_alerts:
          - exp_labels: {job: sglang-watchdog, model: m, severity: error}
            exp_annotations:
              summary: m fails its clients, and no incident says why
              description: 50% of the last 30 minutes' turns were unusable. The objective is 99%.
              runbook_url: docs/runbook.md#budget_burn

  - name: the loss of decode's watchdog pages once, at its router
    interval: 30s
    input_series:
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="r", engine="router", model="m", role="router"}
        values: 1x40
      - series: up{job="sglang-watchdog", instance="r"}
        values: 1x40
      - series: sglang_watchdog_open_incidents{job="sglang-watchdog", instance="r", engine="router", kind="wedge"}
        values: 0x4 1x35
      - series: sglang_watchdog_engine_reason{job="sglang-watchdog", instance="r", engine="router", reason="engines_gone"}
        values: 0x4 1x35
      - series: sglang_watchdog_members_unwatched{job="sglang-watchdog", instance="r", engine="router"}
        values: 0x3 1x36
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="d", engine="decode", model="m", role="decode"}
        values: 1x3 stale
      - series: up{job="sglang-watchdog", instance="d"}
        values: 1x3 0x36
    promql_expr_test:
      - expr: count by (alertname, engine) (last_over_time(ALERTS{alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SGLangEngineWedged", engine="router"}', value: 1}

  - name: decode's errors page once although its router sees them first, and a router's own errors page
    interval: 30s
    input_series:
      - series: up{job="sglang-watchdog", instance="r"}
        values: 1x20
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="r", engine="router", model="m", role="router"}
        values: 1x20
      - series: sglang_watchdog_open_pages{job="sglang-watchdog", instance="r", engine="router", kind="degraded"}
        values: 0 0 1x8 0x9
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="d", engine="decode", model="m", role="decode"}
        values: 1x20
      - series: sglang_watchdog_open_pages{job="sglang-watchdog", instance="d", engine="decode", kind="degraded"}
        values: 0 0 0 1x5 0x11
      - series: sglang_watchdog_engine_info{job="sglang-watchdog", instance="s", engine="alone", model="other", role="router"}
        values: 1x20
      - series: sglang_watchdog_open_pages{job="sglang-watchdog", instance="s", engine="alone", kind="degraded"}
        values: 0 0 1x8 0x9
    promql_expr_test:
      - expr: count by (engine) (last_over_time(ALERTS[10m]))
        eval_time: 10m
        exp_samples:
          - {labels: '{engine="decode"}', value: 1}
          - {labels: '{engine="alone"}', value: 1}

  - name: engines stay unwatched, and Prometheus does not miss their watchdogs
    interval: 30s
    input_series:
      - series: sglang_watchdog_members_unwatched{job="sglang-watchdog", instance="r", engine="router"}
        values: 0 2x39
      - series: sglang_watchdog_members_unwatched{job="sglang-watchdog", instance="s", engine="router"}
        values: 0 1x10 0x28
      - series: sglang_watchdog_members_unwatched{job="sglang-watchdog", namespace="b", instance="t", engine="router"}
        values: 1x40
      - series: up{job="sglang-watchdog", namespace="b", instance="u"}
        values: 0x40
    alert_rule_test:
      - {eval_time: 9m, alertname: SGLangEnginesUnwatched}
      - eval_time: 15m
        alertname: SGLangEnginesUnwatched
        exp_alerts:
          - exp_labels: {job: sglang-watchdog, instance: r, engine: router, severity: warning}
            exp_annotations:
              summary: router at r has engines whose watchdogs it cannot read
              description: There are 2. If one of them fails, requests may not be held, and its partner is not restarted.
              runbook_url: http://r/runbook#engines_unwatched
