"""The release, and the version of each stored format."""

__version__ = "0.2.0"

WEIGHTS_VERSION = 1
CHECKPOINT_VERSION = 1
CONFIG_VERSION = 1
NETWORK_VERSION = 1
