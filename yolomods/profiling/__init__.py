"""What a network costs: parameters, FLOPs and latency, by node."""

from yolomods.profiling.cost import count_flops
from yolomods.profiling.profile import NodeProfile, Profile, profile_model

__all__ = ["NodeProfile", "Profile", "count_flops", "profile_model"]
