"""Fleet discovery: which engines the bridge should follow, as that changes while it runs.

A `FleetDiscovery` gives the wanted instances, and the `Reconciler` starts and stops instances to match.
`config_file` gives the entries of the config, and `dns` and `kubernetes` expand those that stand for many
engines. `engine_kinds` fills in the engine of an entry that names none. Another kind of membership would be a
module beside them that `fleet_discovery` adds.
"""

from kvbus.bridge.config import BridgeConfig
from kvbus.bridge.fleet.config_file import ConfigFileDiscovery
from kvbus.bridge.fleet.dns import DnsDiscovery
from kvbus.bridge.fleet.engine_kinds import EngineKindDiscovery
from kvbus.bridge.fleet.interfaces import FleetDiscovery
from kvbus.bridge.fleet.kubernetes import KubernetesDiscovery


def fleet_discovery(config: BridgeConfig) -> FleetDiscovery:
    return EngineKindDiscovery(KubernetesDiscovery(DnsDiscovery(ConfigFileDiscovery(config))))
