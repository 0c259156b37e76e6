# Rules group by `job`, which should hold the replicas of one service.
groups:
  - name: demur-promise
    rules:
      - alert: DemurGuaranteeSuspended
        expr: max by (job, deployment, certificate, policy) (demur_guarantee_suspended) == 1
        labels: {severity: critical}
        annotations:
          summary: Policy {{ $labels.policy }} of {{ $labels.deployment }} is suspended, and abstains on every image.
          description: Find the cause at /v1/admin/guarantees. Then recalibrate, or resume it.

      - alert: DemurMonitorPaused
        expr: |
          max by (job, deployment, certificate, policy) (demur_monitor_paused) == 1
          unless max by (job, deployment, certificate, policy) (demur_guarantee_suspended) == 1
        labels: {severity: warning}
        annotations:
          summary: Policy {{ $labels.policy }} of {{ $labels.deployment }} answers, but the monitor cannot test all its targets.
          description: The cause and its remedy are under `pauses` at /v1/admin/guarantees.

      - alert: DemurEvidenceRising
        expr: |
          max by (job, deployment, certificate, policy) (demur_guarantee_evidence) > 0.25
          unless max by (job, deployment, certificate, policy) (demur_guarantee_suspended) == 1
        labels: {severity: warning}
        annotations:
          summary: The audit sample gives evidence against policy {{ $labels.policy }} of {{ $labels.deployment }}.
          description: The alarm threshold is not reached yet. Label the pending audit samples.

      - alert: DemurAuditStalled
        expr: max by (job, deployment, certificate, policy) (demur_audit_waiting_seconds) > 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: An audit sample of policy {{ $labels.policy }} of {{ $labels.deployment }} has had no label for a week.
          description: The monitor cannot process later samples. Label the review queue, oldest first.

      - alert: DemurDrift
        expr: max by (job, deployment, certificate, policy) (demur_drifted) == 1
        labels: {severity: critical}
        annotations:
          summary: An API key of {{ $labels.deployment }} has drifted, and abstains on every image.
          description: The key is under `streams` at /v1/admin/guarantees. Look for a new scanner or stain.

      - alert: DemurTrafficShifted
        expr: max by (job, deployment, certificate, policy) (demur_traffic_shifted) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The outcomes of policy {{ $labels.policy }} of {{ $labels.deployment }} differ from those of the calibration data.
          description: Look for a new scanner, stain or case mix. Only labels show errors.

      - alert: DemurWatchBehind
        expr: max by (job) (demur_watch_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The monitor is more than five minutes behind the audit log.
          description: A violated guarantee would be detected late. See the service's log.

      - alert: DemurReplicasDisagree
        expr: |
          count by (job, deployment) (
            sum by (job, deployment, certificate) (rate(demur_decisions_total[2m])) > 0
          ) > 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: More than one certificate has been deciding in {{ $labels.deployment }} for ten minutes.
          description: Check that all replicas have the same DEMUR_DATABASE_URL.

  - name: demur-service
    rules:
      - alert: DemurDown
        expr: sum by (job) (demur_ready_workers) == 0 or absent(demur_ready_workers)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready.
          description: If one runs, its /readyz says why.

      - alert: DemurDeploymentDown
        expr: max by (job, deployment) (demur_deployment_unready_workers) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Some worker cannot serve the deployment {{ $labels.deployment }}.
          description: /readyz?deployment={{ $labels.deployment }} says why.

      - alert: DemurReplicaDown
        # The second operand matches a replica that no longer responds to scrapes.
        expr: |
          demur_ready_workers == 0
          or (up == 0 and on (job) demur_ready_workers)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} is not ready.
          description: If it runs, its /readyz says why.

      - alert: DemurErrors
        # Probes are excluded: they would mask the error rate at low traffic.
        expr: |
          sum by (job) (rate(demur_requests_total{route!~".*(health|ready|metrics).*", status=~"5.."}[5m]))
          / sum by (job) (rate(demur_requests_total{route!~".*(health|ready|metrics).*"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 1% of requests fail.
          description: The log names each one's cause. Check the database and its disk.

      - alert: DemurOverloaded
        expr: |
          sum by (job) (rate(demur_requests_total{status="429"}[5m]))
          / sum by (job) (rate(demur_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of requests get 429.
          description: Add replicas if demur_waiting_images is high; else a key is over its rate limit.

      - alert: DemurSlowAuditLog
        expr: |
          histogram_quantile(0.99, sum by (job, le) (rate(demur_audit_commit_seconds_bucket[5m])))
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commits to the audit log take more than 250 ms.
          description: Every response waits for one. Check the database's disk.

      - alert: DemurWorkerDied
        # A restart of the whole replica resets the counter, which must not fire.
        expr: demur_worker_starts_total > min_over_time(demur_worker_starts_total[15m])
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.instance }} died, and was replaced.
          description: The log gives its exit code. After -9, check the memory limit.
