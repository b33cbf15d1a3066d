"""The parts of `against_peer.py`."""
