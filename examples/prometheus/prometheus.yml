rule_files: [alerts.yml]

scrape_configs:
  - job_name: rigboot
    metrics_path: /api/v1/metrics
    # Make the token with `rigboot token create prometheus > rigboot-token`.
    authorization: { credentials_file: rigboot-token }
    static_configs:
      - targets: ["127.0.0.1:8473"]
