"""The `ray` command, for nodes that keep to their --node-ip-address.

RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 is the only setting under which Ray never looks for a route to
a public DNS server to learn its own address. `ray start` takes it to mean a machine that cannot
have a second node, so the command, and only the command, is shown the value 1.
"""

from types import SimpleNamespace

from ray._private import ray_constants
from ray.scripts import scripts

if __name__ == "__main__":
    constants = vars(ray_constants) | {"ENABLE_RAY_CLUSTER": True}
    vars(scripts)["ray_constants"] = SimpleNamespace(**constants)
    scripts.cli()
