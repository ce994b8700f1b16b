global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: mqrl
    # Compose's DNS gives an address for each replica of a service. The dots keep search domains out.
    dns_sd_configs:
      - names: [learner., evaluator., autoscaler., collector., gateway.]
        type: A
        port: 9100
        refresh_interval: 5s
