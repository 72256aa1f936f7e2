"""Each collective as the messages that one rank sends and receives."""

import torch

# NCCL builds gather, scatter and all-to-all from sends and receives, so they share the transfers' connections.
RING, DIRECT = "ring", "direct"


class Launch:
    """One kernel. Its methods are named after the calls that they add to it."""

    def __init__(self, memory, rank, size):
        self.memory, self.rank, self.everyone = memory, rank, range(size)
        self.sends, self.receives, self.reductions = [], [], []

    def send(self, tensor, peer, op=None):
        self._add(self.sends, self.rank, peer, op, tensor)

    def receive(self, tensor, peer, op=None):
        self._add(self.receives, peer, self.rank, op, tensor)

    def _add(self, messages, source, target, op, tensor):
        if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be contiguous")
        if tensor.numel() or op is None:  # NCCL drops an empty collective
            messages.append(((RING if op else DIRECT, source, target), op, self.memory.view(tensor)))

    def _parts(self, whole):
        return whole if isinstance(whole, list) else whole.view(-1).tensor_split(len(self.everyone))

    def _reduce_into(self, output, op, code):
        parts = [torch.empty_like(output) for _ in self.everyone]
        for peer, part in enumerate(parts):
            self.receive(part, peer, op)
        self.reductions.append((self.memory.view(output), [self.memory.view(part) for part in parts], code))

    def broadcast(self, tensor, root):
        for peer in self.everyone if self.rank == root else ():
            self.send(tensor, peer, "broadcast")
        self.receive(tensor, root, "broadcast")

    def reduce(self, tensor, code, root):
        self.send(tensor, root, "reduce")
        if self.rank == root:
            self._reduce_into(tensor, "reduce", code)

    def all_reduce(self, tensors, code):
        for tensor in tensors:
            for peer in self.everyone:
                self.send(tensor, peer, "all_reduce")
            self._reduce_into(tensor, "all_reduce", code)

    def all_gather(self, wholes, tensors):
        for whole, tensor in zip(wholes, tensors):
            for peer, part in enumerate(self._parts(whole)):
                self.send(tensor, peer, "all_gather")
                self.receive(part, peer, "all_gather")

    def reduce_scatter(self, tensors, wholes, code):
        for tensor, whole in zip(tensors, wholes):
            for peer, part in enumerate(self._parts(whole)):
                self.send(part, peer, "reduce_scatter")
            self._reduce_into(tensor, "reduce_scatter", code)

    def gather(self, wholes, tensor, root):
        self.send(tensor, root)
        self.all_to_all(wholes[0] if self.rank == root else (), ())

    def scatter(self, tensor, wholes, root):
        self.receive(tensor, root)
        self.all_to_all((), wholes[0] if self.rank == root else ())

    def all_to_all(self, outputs, inputs):
        for peer, tensor in enumerate(inputs):
            self.send(tensor, peer)
        for peer, tensor in enumerate(outputs):
            self.receive(tensor, peer)
