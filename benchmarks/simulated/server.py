"""`tensorpier-server`, with the simulated accelerator as its device."""

from tensorpier_server import app, cli
from tensorpier_server.devices.discovery import host_device
from tensorpier_server.executor import worker_process


def main(worker="benchmarks.simulated.worker"):
    app.select_devices = lambda *_: [host_device(1, None)._replace(name="simulated", kind="simulated")]
    worker_process.WORKER_MODULE = worker
    cli.main()


if __name__ == "__main__":
    main()
