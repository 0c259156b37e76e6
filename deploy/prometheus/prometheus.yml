global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# No alert is delivered until this names an Alertmanager.
# alerting:
#   alertmanagers: [{static_configs: [{targets: ["alertmanager:9093"]}]}]

scrape_configs:
  # Scrape each replica directly: through the load balancer, their counters would be interleaved.
  - job_name: demur
    dns_sd_configs: [{names: [replica], type: A, port: 8000, refresh_interval: 15s}]
