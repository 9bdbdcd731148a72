global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: sharpserve
    authorization:
      credentials_file: /run/sharpserve_api_key
    static_configs:
      - targets: ["sharpserve:8000"]
