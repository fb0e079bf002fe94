# Scrapes a cluster whose daemons run with `--metrics-port 9222`. Change the two hosts, and then:
#   prometheus --config.file deploy/prometheus/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each cluster. The alerts and the dashboard take any name that starts with "momentumd".
  - job_name: momentumd
    # momentumd_build_info has a `task` label of its own, with the same value as its target's.
    honor_labels: true
    # Any one task lists them all. A second is for a Prometheus that starts while the first is down.
    http_sd_configs:
      - url: http://ps-0.example.com:9222/targets
        refresh_interval: 30s
      - url: http://ps-1.example.com:9222/targets
        refresh_interval: 30s
