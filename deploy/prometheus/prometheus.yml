global:
  scrape_interval: 5s

scrape_configs:
  - job_name: tensorpier
    # An admin's key sees every tenant.
    authorization:
      credentials_file: /run/secrets/key
    static_configs:
      - targets: ["tensorpier:8000"]
