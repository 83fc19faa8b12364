"""The models and ops that the server offers: their sources, configs, versions and uploads."""
