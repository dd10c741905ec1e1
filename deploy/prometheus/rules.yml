# Alerts for sglang-watchdog. Scrape it under the job name `sglang-watchdog`, every 30 s or faster.
#
# The first seven alerts follow the watchdog's own incidents, so they agree with the pages that it
# sends itself, and use the thresholds in its config. Each also watches the count of opened
# incidents, to catch an incident that opens and resolves between two scrapes. An engine or
# router that only waits for a failed engine has no incident, so one fault fires one alert.
# For the same reason, a spike and the corruption that explains it fire the alert of whichever came
# first, until both have ended: `open_pages` counts them as one.
#
# Replicas may share a name, so every alert about one keeps `instance`. The runbook's links take
# that label for the address of the admin listener, which serves the runbook.
groups:
  - name: sglang-engines
    rules:
      - alert: SGLangEngineWedged
        expr: |
          max_over_time(sglang_watchdog_open_incidents{kind="wedge"}[1m]) > 0
            or increase(sglang_watchdog_incidents_total{kind="wedge"}[1m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} is wedged"
          description: >-
            It stopped making progress
            {{- with printf "topk(1, increase(sglang_watchdog_wedges_total{instance=%q, engine=%q, reason!='peer_stuck'}[15m]) > 0)" $labels.instance $labels.engine | query }}
            ({{ . | first | label "reason" }}){{ end }}.
            The status page at {{ $labels.instance }} has the evidence and the action taken.
          runbook_url: http://{{ $labels.instance }}/runbook#wedge

      - alert: SGLangEngineDown
        expr: |
          max_over_time(sglang_watchdog_open_incidents{kind="down"}[1m]) > 0
            or increase(sglang_watchdog_incidents_total{kind="down"}[1m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} is down"
          description: >-
            Its process or port is gone.
            The status page at {{ $labels.instance }} has the evidence and the action taken.
          runbook_url: http://{{ $labels.instance }}/runbook#down

      # The last condition is for watchdogs of a release that lacks `open_pages`.
      - alert: SGLangLeakSpike
        expr: |
          max_over_time(sglang_watchdog_open_pages{kind="leak_spike"}[1m]) > 0
            or increase(sglang_watchdog_opened_pages_total{kind="leak_spike"}[1m]) > 0
            or (
              (
                max_over_time(sglang_watchdog_open_incidents{kind="leak_spike"}[1m]) > 0
                  or increase(sglang_watchdog_incidents_total{kind="leak_spike"}[1m]) > 0
              ) unless max_over_time(sglang_watchdog_open_pages{kind="leak_spike"}[1m])
            )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} gives many bad responses"
          description: >-
            {{ with printf "max(sglang_watchdog_spike_window_bad_ratio{instance=%q, engine=%q})" $labels.instance $labels.engine | query -}}
            Up to {{ . | first | value | humanizePercentage }} of recent responses are bad. {{ end -}}
            {{ with printf "sglang_watchdog_open_incidents{instance=%q, kind='corruption'} > 0" $labels.instance | query -}}
            Probes or audits find wrong data on {{ . | first | label "engine" }}. {{ end -}}
            The status page at {{ $labels.instance }} has the causes and examples.
          runbook_url: http://{{ $labels.instance }}/runbook#leak_spike

      - alert: SGLangCorruption
        expr: |
          max_over_time(sglang_watchdog_open_pages{kind="corruption"}[1m]) > 0
            or increase(sglang_watchdog_opened_pages_total{kind="corruption"}[1m]) > 0
        labels:
          severity: error
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} returns wrong data"
          description: >-
            Its answers may be wrong although they look sound.
            The status page at {{ $labels.instance }} says where, and what is in force.
          runbook_url: http://{{ $labels.instance }}/runbook#corruption

      # A router sees the errors of its engines too. So its alert waits until they have been scraped,
      # and is left out if one of them has its own.
      - alert: SGLangDegraded
        expr: |
          (
            max_over_time(sglang_watchdog_open_pages{kind="degraded"}[1m]) > 0
              or increase(sglang_watchdog_opened_pages_total{kind="degraded"}[1m]) > 0
          ) unless on (job, instance, engine) (
            sglang_watchdog_engine_info{role="router"}
              unless on (job, instance, engine) sglang_watchdog_open_pages{kind="degraded"} offset 45s > 0
            or sglang_watchdog_engine_info{role="router"} and on (job, namespace, model) (
              sglang_watchdog_engine_info{role!="router"}
                and on (job, instance, engine) max_over_time(sglang_watchdog_open_pages{kind="degraded"}[5m]) > 0
            )
            or max_over_time(sglang_watchdog_members_unwatched[2m]) > 0
              and on (job, namespace) min_over_time(up[2m]) == 0
          )
        labels:
          severity: error
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} serves, but fails or crawls"
          description: >-
            {{ with printf "sglang_watchdog_failed_ratio{instance=%q, engine=%q} > 0" $labels.instance $labels.engine | query -}}
            {{ . | first | value | humanizePercentage }} of recent requests failed. {{ end -}}
            {{ with printf "sglang_watchdog_slowdown_ratio{instance=%q, engine=%q} >= 2" $labels.instance $labels.engine | query -}}
            Tokens take {{ . | first | value | printf "%.1f" }} times as long as usual. {{ end -}}
            It is not restarted for this. The status page at {{ $labels.instance }} has the figures.
          runbook_url: http://{{ $labels.instance }}/runbook#degraded

      - alert: SGLangEnginePaused
        expr: |
          max_over_time(sglang_watchdog_open_incidents{kind="paused"}[1m]) > 0
            or increase(sglang_watchdog_incidents_total{kind="paused"}[1m]) > 0
        labels:
          severity: error
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} is paused, and clients wait"
          description: It is not restarted for this. Resume it, or move the traffic.
          runbook_url: http://{{ $labels.instance }}/runbook#paused

      - alert: SGLangRecoveryGaveUp
        expr: |
          max_over_time(sglang_watchdog_open_incidents{kind="gave_up"}[1m]) > 0
            or increase(sglang_watchdog_incidents_total{kind="gave_up"}[1m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "The watchdog has stopped restarting {{ $labels.engine }} at {{ $labels.instance }}"
          description: Its restarts are used up. The engine stays out until someone acts.
          runbook_url: http://{{ $labels.instance }}/runbook#gave_up

      # The second condition also catches a loop of restarts by systemd, Docker or the kubelet.
      # `increase` extrapolates and gives fractions, so "3 or more" is written as "> 2.5".
      - alert: SGLangRestartLoop
        expr: |
          sglang_watchdog_restarts_in_window >= 3
            or sum without (kind) (increase(sglang_watchdog_incidents_total{kind=~"wedge|down"}[1h])) > 2.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} keeps failing"
          description: It has failed or been restarted {{ $value | printf "%.0f" }} times lately.
          runbook_url: http://{{ $labels.instance }}/runbook#restart_loop

  # Siblings are the other engines of one job and namespace that have the same model, weights and
  # role. Requests with tools go bad far more often, so they are compared apart from plain ones.
  - name: sglang-siblings
    rules:
      # An engine whose model changed within the window is left out, since its counts mix the two.
      - record: replica_verdict:sglang_watchdog_responses:increase15m
        expr: |
          (
            label_replace(increase(sglang_watchdog_tool_responses_total[15m]), "requests", "tools", "", "")
              or label_replace(
                increase(sglang_watchdog_responses_total[15m]) - increase(sglang_watchdog_tool_responses_total[15m]),
                "requests", "plain", "", ""
              )
          )
            * on (job, instance, engine) group_left (model, weights, role) (
              sglang_watchdog_engine_info{model!=""}
                and on (job, instance, engine)
              count by (job, instance, engine) (last_over_time(sglang_watchdog_engine_info{model!=""}[15m])) == 1
            )
      - record: replica:sglang_watchdog_responses:increase15m
        expr: sum without (verdict) (replica_verdict:sglang_watchdog_responses:increase15m)
      - record: replica:sglang_watchdog_bad_responses:increase15m
        expr: sum without (verdict) (replica_verdict:sglang_watchdog_responses:increase15m{verdict!="clean"})
      - record: siblings:sglang_watchdog_responses:increase15m
        expr: |
          sum by (job, namespace, model, weights, role, requests) (replica:sglang_watchdog_responses:increase15m)
            - on (job, namespace, model, weights, role, requests) group_right ()
          replica:sglang_watchdog_responses:increase15m
      - record: siblings:sglang_watchdog_bad_responses:increase15m
        expr: |
          sum by (job, namespace, model, weights, role, requests) (replica:sglang_watchdog_bad_responses:increase15m)
            - on (job, namespace, model, weights, role, requests) group_right ()
          replica:sglang_watchdog_bad_responses:increase15m
      # The replica's share of bad responses less its siblings', once each side has 100 responses.
      - record: replica:sglang_watchdog_bad_share_over_siblings:ratio15m
        expr: |
          replica:sglang_watchdog_bad_responses:increase15m / (replica:sglang_watchdog_responses:increase15m >= 100)
            - siblings:sglang_watchdog_bad_responses:increase15m / (siblings:sglang_watchdog_responses:increase15m >= 100)

      # The difference is over one point, over the siblings' own share, and over four standard
      # errors, and it rests on at least 10 bad responses.
      - alert: SGLangReplicaWorseThanSiblings
        expr: |
          max without (requests) (
            replica:sglang_watchdog_bad_share_over_siblings:ratio15m
              > 0.01
              > siblings:sglang_watchdog_bad_responses:increase15m / siblings:sglang_watchdog_responses:increase15m
              > 4 * sqrt(
                (replica:sglang_watchdog_bad_responses:increase15m + siblings:sglang_watchdog_bad_responses:increase15m)
                  / (replica:sglang_watchdog_responses:increase15m * siblings:sglang_watchdog_responses:increase15m)
              )
              and replica:sglang_watchdog_bad_responses:increase15m >= 10
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} is worse than its siblings"
          description: >-
            Over 15 minutes, {{ $value | humanizePercentage }} of its responses were bad beyond the share
            that the other replicas of {{ $labels.model }} have for like requests.
          runbook_url: http://{{ $labels.instance }}/runbook#worse_than_siblings

  # A service is the engines and routers of one job and namespace that have the same model.
  - name: sglang-service-levels
    rules:
      # After Prometheus has restarted, an engine's old labels may linger beside its new ones.
      - record: replica:sglang_watchdog_engine:info
        expr: topk by (job, instance, engine) (1, max without (weights) (sglang_watchdog_engine_info))

      # Only the first watchdog on a turn's way counts it, so the sum has each turn once.
      - record: service_result:sglang_watchdog_turns:rate2m
        expr: |
          sum by (job, namespace, model, result) (
            rate(sglang_watchdog_turns_total[2m])
              * on (job, instance, engine) group_left (model) replica:sglang_watchdog_engine:info
          )
      - record: service:sglang_watchdog_turns:rate2m
        expr: sum without (result) (service_result:sglang_watchdog_turns:rate2m)
      # A turn that is `uninspected` or `excused` is neither usable nor unusable.
      - record: service:sglang_watchdog_unusable_turns:rate2m
        expr: sum without (result) (service_result:sglang_watchdog_turns:rate2m{result=~"bad|failed"})
      - record: service:sglang_watchdog_usable_turns:rate2m
        labels: {repair: after}
        expr: sum without (result) (service_result:sglang_watchdog_turns:rate2m{result=~"clean|repaired"})
      # What an engine's own watchdog has repaired looks clean at its router.
      - record: service:sglang_watchdog_usable_turns:rate2m
        labels: {repair: before}
        expr: |
          clamp_min(
            sum without (result) (service_result:sglang_watchdog_turns:rate2m{result="clean"})
              - on (job, namespace, model)
            sum by (job, namespace, model) (
              rate(sglang_watchdog_turns_repaired_behind_router_total[2m])
                * on (job, instance, engine) group_left (model) replica:sglang_watchdog_engine:info
            ),
            0
          )

      - record: replica:sglang_watchdog_serving
        expr: |
          (
            (
              (
                sglang_watchdog_engine_available == 1
                  unless ignoring (state) sglang_watchdog_engine_state{state="starting"} == 1
                  unless ignoring (kind) sglang_watchdog_open_incidents{kind="paused"} > 0
                  or sglang_watchdog_fallback_usable == 1
              ) unless sglang_watchdog_drained == 1
            ) or 0 * sglang_watchdog_engine_available
          ) * on (job, instance, engine) group_left (model, role) replica:sglang_watchdog_engine:info
      # Any replica will do for its role. A watchdog that is down, or whose engine has not answered
      # yet, names no model. While there is one, a role that has vanished is taken to be out.
      - record: service_role:sglang_watchdog_serving
        expr: |
          max by (job, namespace, model, role) (
            replica:sglang_watchdog_serving{model!=""} or replica:sglang_watchdog_serving == 1
          )
            or 0 * last_over_time(service_role:sglang_watchdog_serving{model!=""}[15m])
              and on (job, namespace) up == 0
            or 0 * last_over_time(service_role:sglang_watchdog_serving{model!="", role!="router"}[15m])
              and on (job, namespace) replica:sglang_watchdog_serving{model=""} == 0
      - record: service:sglang_watchdog_serving
        expr: min without (role) (service_role:sglang_watchdog_serving)

      # The share of turns that were unusable, and of the time that was without service. A long
      # window needs 10 such turns, so that one failure on a quiet night does not page.
      - record: service:sglang_watchdog_errors:ratio5m
        labels: {sli: turns}
        expr: |
          sum_over_time(service:sglang_watchdog_unusable_turns:rate2m[5m])
            / (sum_over_time(service:sglang_watchdog_turns:rate2m[5m]) > 0)
      - record: service:sglang_watchdog_errors:ratio5m
        labels: {sli: time}
        expr: sum_over_time((1 - service:sglang_watchdog_serving)[5m:15s]) / 20
      - record: service:sglang_watchdog_errors:ratio30m
        labels: {sli: turns}
        expr: |
          sum_over_time(service:sglang_watchdog_unusable_turns:rate2m[30m])
            / (sum_over_time(service:sglang_watchdog_turns:rate2m[30m]) > 0)
      - record: service:sglang_watchdog_errors:ratio30m
        labels: {sli: time}
        expr: sum_over_time((1 - service:sglang_watchdog_serving)[30m:15s]) / 120
      - record: service:sglang_watchdog_errors:ratio1h
        labels: {sli: turns}
        expr: |
          sum_over_time(service:sglang_watchdog_unusable_turns:rate2m[1h])
            / (sum_over_time(service:sglang_watchdog_turns:rate2m[1h]) > 0)
            and 60 * sum_over_time(service:sglang_watchdog_unusable_turns:rate2m[1h:1m]) >= 10
      - record: service:sglang_watchdog_errors:ratio1h
        labels: {sli: time}
        expr: sum_over_time((1 - service:sglang_watchdog_serving)[1h:15s]) / 240
      - record: service:sglang_watchdog_errors:ratio6h
        labels: {sli: turns}
        expr: |
          sum_over_time(service:sglang_watchdog_unusable_turns:rate2m[6h])
            / (sum_over_time(service:sglang_watchdog_turns:rate2m[6h]) > 0)
            and 60 * sum_over_time(service:sglang_watchdog_unusable_turns:rate2m[6h:1m]) >= 10
      - record: service:sglang_watchdog_errors:ratio6h
        labels: {sli: time}
        expr: sum_over_time((1 - service:sglang_watchdog_serving)[6h:15s]) / 1440

      - record: replica:sglang_watchdog_paging
        expr: |
          group by (job, namespace, instance, engine) (
            ALERTS{alertstate="firing", alertname=~"SGLang(Engine(Wedged|Down|Paused)|LeakSpike|Corruption|Degraded|RecoveryGaveUp|WatchdogAbsent)"}
          )
      # The alert of a replica that names no model may be about any service in its namespace.
      - record: service:sglang_watchdog_paging
        expr: |
          group by (job, namespace, model) (
            replica:sglang_watchdog_engine:info and on (job, instance, engine) replica:sglang_watchdog_paging
              or service:sglang_watchdog_serving and on (job, namespace) (
                replica:sglang_watchdog_paging
                  unless on (job, instance, engine) replica:sglang_watchdog_engine:info{model!=""}
              )
          )

      # The objective is 99% for both, which leaves a budget of 0.01. At 14.4 times that, an hour
      # spends 2% of 30 days' budget, and at 6 times, six hours spend 5%. It is silent while an
      # incident pages, and until that incident has left the short window.
      - alert: SGLangErrorBudgetBurn
        expr: |
          max without (sli) (
            (
              service:sglang_watchdog_errors:ratio1h > 14.4 * 0.01
                and service:sglang_watchdog_errors:ratio5m > 14.4 * 0.01
                unless on (job, namespace, model) last_over_time(service:sglang_watchdog_paging[7m])
            ) or (
              service:sglang_watchdog_errors:ratio6h > 6 * 0.01
                and service:sglang_watchdog_errors:ratio30m > 6 * 0.01
                unless on (job, namespace, model) last_over_time(service:sglang_watchdog_paging[32m])
            )
          )
        for: 5m
        labels:
          severity: error
        annotations:
          summary: '{{ or $labels.model "A service" }}{{ with $labels.namespace }} in {{ . }}{{ end }} fails its clients, and no incident says why'
          description: >-
            {{ with printf "service:sglang_watchdog_errors:ratio30m{job=%q, namespace=%q, model=%q, sli='turns'} > 0" $labels.job $labels.namespace $labels.model | query -}}
            {{ . | first | value | humanizePercentage }} of the last 30 minutes' turns were unusable. {{ end -}}
            {{ with printf "1800 * service:sglang_watchdog_errors:ratio30m{job=%q, namespace=%q, model=%q, sli='time'} > 0" $labels.job $labels.namespace $labels.model | query -}}
            It gave no service for {{ . | first | value | humanizeDuration }} of the last 30 minutes. {{ end -}}
            The objective is 99%.
          runbook_url: >-
            {{ with printf "up{job=%q, namespace=%q} == 1" $labels.job $labels.namespace | query -}}
            http://{{ . | sortByLabel "instance" | first | label "instance" }}/runbook{{ else }}docs/runbook.md{{ end }}#budget_burn

  - name: sglang-watchdog
    rules:
      # A router pages for a needed engine whose watchdog is gone, so that is not paged twice.
      - alert: SGLangWatchdogAbsent
        expr: |
          up{job="sglang-watchdog"} == 0
            unless on (job, instance) (
              last_over_time(sglang_watchdog_engine_info{role=~"regular|prefill|decode"}[1d])
                and on (job, namespace, model) (
                  sglang_watchdog_engine_info
                    and on (job, instance, engine) sglang_watchdog_engine_reason{reason="engines_gone"} == 1
                )
            )
            or absent(up{job="sglang-watchdog"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'Prometheus cannot reach {{ with $labels.instance }}the watchdog at {{ . }}{{ else }}any watchdog{{ end }}'
          description: If it is down, so is the traffic that it relays, and no other alert can fire.
          # This watchdog cannot serve its runbook, but another may.
          runbook_url: >-
            {{ with query "up{job='sglang-watchdog'} == 1" -}}
            http://{{ . | first | label "instance" }}/runbook{{ else }}docs/runbook.md{{ end }}#watchdog_absent

      - alert: SGLangWatchdogPagingFailing
        expr: |
          max_over_time(sglang_watchdog_outbox_oldest_age_seconds[1m]) > 300
            or sum without (outcome) (increase(sglang_watchdog_page_deliveries_total{outcome="dropped"}[15m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "The watchdog at {{ $labels.instance }} cannot page {{ $labels.receiver }}"
          description: A page has waited for over 5 minutes, or was dropped. An incident may be open.
          runbook_url: http://{{ $labels.instance }}/runbook#paging_failing

      - alert: SGLangResponsesNotInspected
        expr: |
          sum without (reason) (increase(sglang_watchdog_responses_not_inspected_total{reason!~"cut_short|fallback|continuation|upgrade"}[10m])) > 10
            and
          sum without (reason) (rate(sglang_watchdog_responses_not_inspected_total{reason!~"cut_short|fallback|continuation|upgrade"}[10m]))
            / (
              sum without (reason) (rate(sglang_watchdog_responses_not_inspected_total{reason!~"cut_short|fallback|continuation|upgrade"}[10m]))
                + sum without (verdict) (rate(sglang_watchdog_responses_total[10m]))
            ) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 10% of the responses of {{ $labels.engine }} at {{ $labels.instance }} are not inspected"
          description: >-
            {{ $value | printf "%.0f" }} passed unseen in 10 minutes, so a spike could be missed.
          runbook_url: http://{{ $labels.instance }}/runbook#not_inspected

      - alert: SGLangCacheNotChecked
        expr: |
          sum without (source, outcome) (increase(sglang_watchdog_integrity_reads_total{source="missed"}[30m])) > 10
            unless
          sum without (source, outcome) (increase(sglang_watchdog_integrity_reads_total{source=~"device|host|storage"}[30m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No probe or audit reads the cache of {{ $labels.engine }} at {{ $labels.instance }}"
          description: They all miss it, so a corrupt cache would go unseen.
          runbook_url: http://{{ $labels.instance }}/runbook#cache_not_checked

      - alert: SGLangWatchdogKeyRefused
        expr: max_over_time(sglang_watchdog_engine_key_refused[1m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} refuses the watchdog's API key"
          description: Heartbeats and canaries fail, so a wedge could be missed.
          runbook_url: http://{{ $labels.instance }}/runbook#key_refused

      - alert: SGLangWatchdogProbesRefused
        expr: |
          max_over_time(sglang_watchdog_engine_probes_refused[1m]) > 0
            unless max_over_time(sglang_watchdog_engine_key_refused[1m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} answers the watchdog's canaries with errors"
          description: That is no wedge, but a wedge could be missed while it lasts.
          runbook_url: http://{{ $labels.instance }}/runbook#probe_refused

      - alert: SGLangWatchdogWorkerMissing
        expr: min_over_time(sglang_watchdog_workers_missing[1m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A host of {{ $labels.engine }} at {{ $labels.instance }} has no worker that answers"
          description: Its ranks cannot be seen, and a restart would not cover it.
          runbook_url: http://{{ $labels.instance }}/runbook#worker_missing

      # A watchdog that Prometheus cannot reach either has its own alert.
      - alert: SGLangEnginesUnwatched
        expr: |
          min_over_time(sglang_watchdog_members_unwatched[1m]) > 0
            unless ignoring (reason) sglang_watchdog_engine_reason{reason="engines_gone"} == 1
            unless on (job, namespace) up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.engine }} at {{ $labels.instance }} has engines whose watchdogs it cannot read"
          description: >-
            There are {{ $value }}. If one of them fails, requests may not be held, and its partner is not restarted.
          runbook_url: http://{{ $labels.instance }}/runbook#engines_unwatched

      - alert: SGLangWatchdogCrashed
        expr: increase(sglang_watchdog_crashes_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The watchdog at {{ $labels.instance }} crashed, and was replaced"
          description: The engine ran on, but the requests that were open were cut.
          runbook_url: http://{{ $labels.instance }}/runbook#watchdog_crashed

      - alert: SGLangWatchdogStoreFailing
        expr: |
          min_over_time(sglang_watchdog_store_healthy[1m]) == 0
            or min_over_time(sglang_watchdog_restart_history_saved[1m]) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The watchdog at {{ $labels.instance }} cannot write its state"
          description: It still relays and pages, but evidence and the restart history are being lost.
          runbook_url: http://{{ $labels.instance }}/runbook#store_failing

      - alert: SGLangWatchdogReloadFailed
        expr: max_over_time(sglang_watchdog_config_reload_success[1m]) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The watchdog at {{ $labels.instance }} refused its new config"
          description: The old one is in force. With this file, the watchdog may not start again.
          runbook_url: http://{{ $labels.instance }}/runbook#reload_failed
