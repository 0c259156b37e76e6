# For `promtool test rules`. Each alert has a case that must fire it, and a similar one that must not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a healthy service fires no alert during an activation and a restart
    interval: 1m
    input_series:
      - {series: 'up{job="d", instance="a"}', values: 1x20 0 1x40}
      - {series: 'up{job="another"}', values: 0x60}
      - {series: 'demur_ready_workers{job="d", instance="a"}', values: 2x20 0 2x40}
      - {series: 'demur_ready_workers{job="d", instance="b"}', values: 2x60}
      - {series: 'demur_worker_starts_total{job="d", instance="a"}', values: 3x20 2x40}
      - {series: 'demur_guarantee_suspended{job="d", policy="p"}', values: 0x60}
      - {series: 'demur_monitor_paused{job="d", policy="p"}', values: 0x60}
      - {series: 'demur_guarantee_evidence{job="d", policy="p", instance="a"}', values: 0.2x60}
      - {series: 'demur_guarantee_evidence{job="d", policy="p", instance="b"}', values: 0.2x60}
      - {series: 'demur_audit_waiting_seconds{job="d", policy="p"}', values: 500000x60}
      - {series: 'demur_drifted{job="d", policy="p"}', values: 0x60}
      - {series: 'demur_traffic_shifted{job="d", policy="p"}', values: 1x20 0x40}
      - {series: 'demur_watch_lag_seconds{job="d"}', values: 200x60}
      - {series: 'demur_decisions_total{job="d", certificate="old"}', values: 0+60x20 1200x40}
      - {series: 'demur_decisions_total{job="d", certificate="new"}', values: 0x20 0+60x40}
      - {series: 'demur_decisions_total{job="d", deployment="north", certificate="its"}', values: 0+60x60}
      - {series: 'demur_deployment_unready_workers{job="d", deployment="north"}', values: 0x20 2 0x40}
      - {series: 'demur_requests_total{job="d", route="/v1/predict", status="200"}', values: 0+1000x60}
      - {series: 'demur_requests_total{job="d", route="/v1/predict", status="422"}', values: 0+100x60}
      - {series: 'demur_requests_total{job="d", route="/v1/predict", status="429"}', values: 0+40x60}
      - {series: 'demur_requests_total{job="d", route="/v1/predict", status="503"}', values: 0+5x60}
      - {series: 'demur_requests_total{job="d", route="/readyz", status="503"}', values: 0+30x60}
      - {series: 'demur_audit_commit_seconds_bucket{job="d", le="0.25"}', values: 0+995x60}
      - {series: 'demur_audit_commit_seconds_bucket{job="d", le="1.0"}', values: 0+1000x60}
      - {series: 'demur_audit_commit_seconds_bucket{job="d", le="+Inf"}', values: 0+1000x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 59m, exp_samples: []}

  - name: guarantee alerts fire, and two replicas raise one alert
    interval: 1m
    input_series:
      - {series: 'demur_ready_workers{job="d"}', values: 2x60}
      - {series: 'demur_guarantee_suspended{job="d", policy="broken", instance="a"}', values: 1x60}
      - {series: 'demur_guarantee_suspended{job="d", policy="broken", instance="b"}', values: 1x60}
      - {series: 'demur_monitor_paused{job="d", policy="broken"}', values: 1x60}
      - {series: 'demur_monitor_paused{job="d", policy="p"}', values: 1x60}
      - {series: 'demur_guarantee_evidence{job="d", policy="broken"}', values: 1x60}
      - {series: 'demur_guarantee_evidence{job="d", policy="p"}', values: 0.3x60}
      - {series: 'demur_audit_waiting_seconds{job="d", policy="p"}', values: 700000x60}
      - {series: 'demur_drifted{job="d", policy="p"}', values: 0x39 1x20}
      - {series: 'demur_traffic_shifted{job="d", policy="p"}', values: 1x60}
      - {series: 'demur_watch_lag_seconds{job="d"}', values: 400x60}
      - {series: 'demur_decisions_total{job="d", certificate="old"}', values: 0+60x60}
      - {series: 'demur_decisions_total{job="d", certificate="new"}', values: 0+60x60}
    promql_expr_test:
      - expr: &firing count by (alertname, policy, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="DemurGuaranteeSuspended", policy="broken"}', value: 1}
          - {labels: '{alertname="DemurMonitorPaused", policy="p"}', value: 1}
          - {labels: '{alertname="DemurEvidenceRising", policy="p"}', value: 1}
          - {labels: '{alertname="DemurAuditStalled", policy="p"}', value: 1}
          - {labels: '{alertname="DemurDrift", policy="p"}', value: 1}
          - {labels: '{alertname="DemurTrafficShifted", policy="p"}', value: 1}
          - {labels: '{alertname="DemurWatchBehind"}', value: 1}
          - {labels: '{alertname="DemurReplicasDisagree"}', value: 1}

  - name: service alerts fire
    interval: 1m
    input_series:
      - {series: 'demur_ready_workers{job="d", instance="a"}', values: 2x30}
      - {series: 'demur_ready_workers{job="d", instance="unready"}', values: 0x30}
      - {series: 'up{job="d", instance="silent"}', values: 0x30}
      - {series: 'demur_worker_starts_total{job="d", instance="a"}', values: 2x15 3x15}
      - {series: 'demur_deployment_unready_workers{job="d", deployment="north"}', values: 2x30}
      - {series: 'demur_requests_total{job="d", route="/healthz", status="200"}', values: 0+500x30}
      - {series: 'demur_requests_total{job="d", route="/v1/predict", status="200"}', values: 0+100x30}
      - {series: 'demur_requests_total{job="d", route="/v1/predict", status="429"}', values: 0+50x30}
      - {series: 'demur_requests_total{job="d", route="/v1/predict", status="503"}', values: 0+3x30}
      - {series: 'demur_audit_commit_seconds_bucket{job="d", le="0.25"}', values: 0+950x30}
      - {series: 'demur_audit_commit_seconds_bucket{job="d", le="1.0"}', values: 0+1000x30}
      - {series: 'demur_audit_commit_seconds_bucket{job="d", le="+Inf"}', values: 0+1000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="DemurReplicaDown", instance="unready"}', value: 1}
          - {labels: '{alertname="DemurReplicaDown", instance="silent"}', value: 1}
          - {labels: '{alertname="DemurWorkerDied", instance="a"}', value: 1}
          - {labels: '{alertname="DemurDeploymentDown"}', value: 1}
          - {labels: '{alertname="DemurErrors"}', value: 1}
          - {labels: '{alertname="DemurOverloaded"}', value: 1}
          - {labels: '{alertname="DemurSlowAuditLog"}', value: 1}

  - name: no replica is ready, and later none is found at all
    interval: 1m
    input_series:
      - {series: 'demur_ready_workers{job="d", instance="a"}', values: 0x3 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: [{labels: '{alertname="DemurDown"}', value: 1}]}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="DemurDown"}', value: 1}]}
