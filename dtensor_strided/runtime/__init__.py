"""Runs programs on local tensors: their steps, the transport, the policy and the plan cache."""
