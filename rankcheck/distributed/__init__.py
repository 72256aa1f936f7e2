"""The functions of `torch.distributed` on NumPy arrays, across processes. For tests and CI, not for training.

`RANKCHECK=1` or `TORCH_DISTRIBUTED_DEBUG=DETAIL` checks every call. This file is the public API.
"""

from rankcheck.backends.cpu import (
    Backend,
    ProcessGroup,
    ProcessGroupWrapper,
    ReduceOp,
    Work,
    is_backend_available,
    register_backend,
)
from rankcheck.distributed.checking import connect_helper
from rankcheck.distributed.collectives import (
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    all_reduce,
    all_reduce_coalesced,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    gather,
    monitored_barrier,
    reduce,
    reduce_scatter,
    reduce_scatter_tensor,
    scatter,
)
from rankcheck.distributed.groups import (
    get_backend,
    get_global_rank,
    get_group_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    is_available,
    new_subgroups,
    new_subgroups_by_enumeration,
)
from rankcheck.distributed.objects import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from rankcheck.distributed.transfers import P2POp, batch_isend_irecv, irecv, isend, recv, send
from rankcheck.distributed.world import (
    GroupMember,
    destroy_process_group,
    init_process_group,
    is_initialized,
    new_group,
)
from rankcheck.errors import DistBackendError, DistError, DistNetworkError, DistStoreError
from rankcheck.store import HashStore, PrefixStore, Store, TCPStore, store_barrier

group = GroupMember
all_gather_single = all_gather_into_tensor  # torch has both names
reduce_scatter_single = reduce_scatter_tensor

__all__ = [
    "Backend",
    "DistBackendError",
    "DistError",
    "DistNetworkError",
    "DistStoreError",
    "GroupMember",
    "HashStore",
    "P2POp",
    "PrefixStore",
    "ProcessGroup",
    "ProcessGroupWrapper",
    "ReduceOp",
    "Store",
    "TCPStore",
    "Work",
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "connect_helper",
    "destroy_process_group",
    "gather",
    "gather_object",
    "get_backend",
    "get_global_rank",
    "get_group_rank",
    "get_process_group_ranks",
    "get_rank",
    "get_world_size",
    "group",
    "init_process_group",
    "irecv",
    "is_available",
    "is_backend_available",
    "is_initialized",
    "isend",
    "monitored_barrier",
    "new_group",
    "new_subgroups",
    "new_subgroups_by_enumeration",
    "recv",
    "recv_object_list",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "register_backend",
    "scatter",
    "scatter_object_list",
    "send",
    "send_object_list",
    "store_barrier",
]
