# Use this in place of prometheus.yml if Prometheus does not run on the head.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: rigboot
    metrics_path: /api/v1/metrics
    scheme: https
    # Save the certificate with `rigboot certificate > rigboot.pem`.
    tls_config: { ca_file: rigboot.pem }
    # Make the token with `rigboot token create prometheus > rigboot-token`.
    authorization: { credentials_file: rigboot-token }
    static_configs:
      # This is the address in `api.listen`, or a name in `api.names`.
      - targets: ["head.example.org:8473"]
