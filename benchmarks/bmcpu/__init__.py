"""The bmcpu ops on model-sized inputs."""
