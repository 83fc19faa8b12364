"""The routes that FastAPI serves, by subject. `control_routes` puts them together."""
