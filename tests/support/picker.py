"""The real `kvbus picker`."""

from support.ports import free_endpoint, free_ports
from support.serving import Router
from support.waiting import START_PATIENCE, until


class Picker(Router):
    """Gateways connect to `address`. What it inherits, such as `workers` and `metric`, asks the metrics port."""

    def __init__(self, processes, *arguments, bus=None, env=None):
        self.port, self.bus, self.headers = free_ports(3), bus or free_endpoint(), {}
        self.address, self.health_address = (f"127.0.0.1:{self.port + n}" for n in (1, 2))
        ports = "--metrics-port", self.port, "--port", self.port + 1, "--health-port", self.port + 2
        self.process = process = processes.start("picker", "--bus", self.bus, *ports, *arguments, env=env)
        until(lambda: "for gateways" in process.log or process.poll() is not None, timeout=START_PATIENCE)
        assert process.poll() is None, process.log
