"""A model of a GPU and of NCCL, on a device called "sim". It was written from torch's and NCCL's source.

Tensors hold real values, and every op is queued on a stream: the host only waits where it would on a GPU, as in
`.item()`. DDP, FSDP2 and pipelines run unchanged. What the model takes from the source:

- A synchronous collective runs on the current stream. All other calls run on their communicator's own stream, and
  `Work.wait()` makes the current stream wait. With a timeout, or for a barrier, it blocks the host too.
- The calls of one communicator run one after another, whatever their streams (NCCL's `ncclLaunchPrepare`).
- The host blocks, with no timeout, while a communicator is made or split, in its first collective, and in the first
  transfer in each direction between two of its ranks (`p2pTaskAppend`). So two first sends that face each other
  never return, however small they are.
- Later, small sends are buffered, eight at most. So is a small broadcast at its root. Tags mean nothing.
- Unbatched transfers have a communicator for each pair on "nccl-lazy", and on the old class without `device_id=`.
  A batch is one launch on the group's communicator.
- The watchdog aborts the process at the timeout. Under TORCH_NCCL_BLOCKING_WAIT=1 there is none, and `wait()` blocks
  the host and raises. The old class gives a synchronous collective no handle, so nothing times that one out.
- "nccl" and "nccl-legacy" are the old class. "nccl2" and "nccl-lazy" are the new one, as in torch 2.15.

Calls that disagree in op or size never end, and nor do those whose peer has died. NCCL may also give wrong values
or an error. The model has no Flight Recorder, and no limit on how far a host runs ahead or on kernels at a time.
A host that waits in an op whose shape depends on values, such as `x[mask]`, shows a frame of device.py.

`fabric.py` is all ranks' devices and their network, `device.py` a rank's side of it, and `groups.py` the backend.
"""
