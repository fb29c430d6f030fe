"""What the command line asks of every part."""

from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.util import find_spec

PEERS = ("ignite", "torchtnt", "accelerate", "lightning", "jax", "torchdata")


@dataclass
class Settings:
    rounds: int | None = None  # None: as many as fit in the part's time
    quick: bool = False
    only: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    peers: bool = True

    def contestants(self, everyone, baseline=None):
        """Those that were asked for, and the baseline. A peer's name starts with its package's."""
        return {
            name: contestant
            for name, contestant in everyone.items()
            if (self.peers or not is_peer(name)) and (name == baseline or _matches(name, self.only))
        }

    def wants(self, case):
        return _matches(case, self.cases)

    def missing_peers(self):
        asked = self.contestants(dict.fromkeys(PEERS))
        missing = [name for name in asked if find_spec(name) is None]
        if "torchtnt" in asked and find_spec("pkg_resources") is None:
            missing.append("pkg_resources (torchtnt imports it, and setuptools 82 dropped it)")
        return missing


def is_peer(name):
    return name.split("-")[0] in PEERS


def _matches(name, patterns):
    return not patterns or any(fnmatch(name.lower(), pattern.lower()) for pattern in patterns)
