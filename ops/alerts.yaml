# Every worker reports the ledger's totals alike, so these take the greatest and never the sum.
# See docs/metrics.md.
groups:
  - name: headrace
    rules:
      - alert: HeadraceObjectiveBreached
        expr: max by (env, stream, objective) (headrace_objective_breached) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stream }} breaches {{ $labels.objective }}"
          description: "Open the console, or run `headrace status`, for the builds and partitions at fault."
      - alert: HeadraceGateWaiting
        expr: max by (env, stream) (headrace_gate_state{state="waiting"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The gate of {{ $labels.stream }} is waiting"
          description: "`headrace status` says for what. Records wait on the raw topic."
      - alert: HeadraceGateUnattended
        expr: max by (env, stream) (headrace_gate_state{state="unattended"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stream }} has records and no worker"
          description: "Start one with `headrace run`."
      - alert: HeadraceStreamPaused
        expr: max by (env, stream) (headrace_health_state{state="paused"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }} is still paused"
          description: "Resume it before unread records expire."
      - alert: HeadraceMonitorSilent
        expr: max by (env, stream) (headrace_monitored) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No monitor judges {{ $labels.stream }}"
          description: "Run a worker with the part `monitor`."
      - alert: HeadraceLagHigh
        expr: max by (env, stream) (headrace_lag_records) > 100000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }} is {{ $value | humanize }} records behind"
          description: "Start more workers, up to one a partition."
      - alert: HeadraceQuarantineOld
        expr: time() - max by (env, stream) (headrace_quarantine_oldest_timestamp_seconds) > 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A record of {{ $labels.stream }} has been in quarantine for over a day"
          description: "Replay it or discard it."
      - alert: HeadraceRowsStale
        expr: max by (env, stream) (headrace_stale_rows) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Consumers of {{ $labels.stream }} hold {{ $value | humanize }} stale rows"
          description: "Replay the records under `--state stale`, or change the rows again. A discard does not end it."
      - alert: HeadraceAlertsUndelivered
        expr: max by (env, stream) (headrace_undelivered_alerts) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The webhook does not take the alerts of {{ $labels.stream }}"
          description: "They are kept. See the worker's log."
      - alert: HeadraceConnectorStuck
        expr: max by (env, connector) (headrace_connector_state{state=~"failed|waiting"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The connector {{ $labels.connector }} is stuck"
          description: "`headrace connector status` says why."
      - alert: HeadraceJoinStuck
        expr: max by (env, join) (headrace_join_state{state!="ok"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The join {{ $labels.join }} is stuck"
          description: "`headrace status` says why."
      - alert: HeadraceTaskStopped
        expr: headrace_task_state{state="stopped"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.task }} has stopped on {{ $labels.instance }}"
          description: "See that worker's log, mend the cause, and restart it."
      - alert: HeadraceStatusUnreadable
        expr: max by (env) (headrace_status_readable) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.env }} can read the status"
          description: "Kafka is out of reach, or the workspace is faulty. Other alerts cannot fire meanwhile."
      - alert: HeadraceAbsent
        expr: absent(headrace_status_readable)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker is being scraped"
          description: "Check that workers run with --metrics, and that Prometheus reaches them."
