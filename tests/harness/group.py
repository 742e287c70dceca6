"""Makes this process a rank.

A process joins one group for life. DTensor's caches compare meshes by value, so after a second
`init_process_group` they would hand back meshes of the destroyed group.
"""

import pytest
import torch

from launch import devices

# Set only in a process that is a rank, to a plugin with a `shared_folder` method.
THIS_RANK = pytest.StashKey()


def join(device, local_rank, **rendezvous):
    torch.set_num_threads(1)
    devices.join(device, local_rank, **rendezvous)
