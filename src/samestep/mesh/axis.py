"""A group of ranks and its collectives. They only move bytes: no backend ever adds for us."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.errors import RunError, SamestepError, UsageError
from samestep.mesh import shared_memory
from samestep.mesh.watch import Watch

T = TypeVar("T")
RELAY_BYTES = 1 << 22  # that a rank passes through shared memory between two barriers


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _all_gather_into(everyone: Tensor, mine: Tensor, group: dist.ProcessGroup | None) -> Any:
    renamed = getattr(dist, "all_gather_single", None)  # since torch 2.13
    return (renamed or dist.all_gather_into_tensor)(everyone, mine, group, async_op=True)


class Axis:
    """Every method is collective. An axis of one rank needs no process group."""

    def __init__(self, group: dist.ProcessGroup | None = None, watch: Watch | None = None) -> None:
        self.group, self.watch = group, watch
        self.size = dist.get_world_size(group) if group else 1
        self.index = dist.get_rank(group) if group else 0
        self.via_host = (
            False  # whether GPU tensors travel as CPU tensors, since NCCL needs a GPU for each rank
        )
        self._mailbox: shared_memory.Mailbox | None = None
        self._relay_turn = 0

    def share_memory(self, timeout: float) -> None:
        """Use shared memory from now on, if all ranks are on one host and can have it."""
        hosts, pids = zip(*self.gather_json((shared_memory.host_id(), os.getpid())), strict=True)
        if self.size > 1 and hosts[0] is not None and len(set(hosts)) == 1:
            size = shared_memory.Mailbox.bytes_for(self.size)
            if segment := shared_memory.allocate(size, self.index == 0, self.gather_json):
                self._mailbox = shared_memory.Mailbox(segment, self.index, list(pids), timeout)

    @property
    def shares_memory(self) -> bool:
        return self._mailbox is not None

    def shared(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """Zeros that every rank sees and may write, or None where there is no such memory."""
        if self._mailbox is None or device.type != "cpu" or numel == 0:
            return None
        segment = shared_memory.allocate(numel * dtype.itemsize, self.index == 0, self.gather_json)
        return torch.frombuffer(segment, dtype=dtype) if segment else None

    def _collective(self) -> contextlib.AbstractContextManager[None]:
        return self.watch.waiting() if self.watch else contextlib.nullcontext()

    def barrier(self) -> None:
        if self._mailbox:
            with self._collective():
                self._mailbox.barrier()
        else:
            self.all_gather(torch.zeros(1))

    def all_gather(self, mine: Tensor) -> Tensor:
        """[...] -> [ranks, ...], for tensors of one shape."""
        if self.size == 1:
            return mine[None]
        if self.via_host and mine.is_cuda:
            return self.all_gather(mine.cpu()).to(mine.device)
        everyone = mine.new_empty((self.size, *mine.shape))
        if mine.numel():
            rows = _bytes(everyone).view(self.size, -1)
            with self._collective():
                if self._mailbox and mine.device.type == "cpu":
                    self._mailbox.all_gather(_bytes(mine.contiguous()), rows)
                else:
                    self._wait(_all_gather_into(rows.view(-1), _bytes(mine.contiguous()), self.group), rows)
        return everyone

    def all_to_all(self, sent: Tensor, to_each: list[int], received: Tensor, from_each: list[int]) -> None:
        """Send consecutive runs of the flat `sent`, of lengths `to_each`, and receive likewise."""
        if self.size == 1:
            received.copy_(sent)
        elif self.via_host and sent.is_cuda:
            on_host = torch.empty_like(received, device="cpu")
            self.all_to_all(sent.cpu(), to_each, on_host, from_each)
            received.copy_(on_host)
        else:
            with self._collective():
                self._wait(dist.all_to_all_single(received, sent, from_each, to_each, self.group, True), sent)

    def scatter_runs(self, flat: Tensor, length: int, senders: list[bool]) -> Callable[[], Tensor]:
        """Start sending run i of `flat`, of `length`, to rank i: a reduce-scatter that leaves the adding to the caller.

        A rank that is not among the `senders` passes an empty `flat`. The result waits, and returns what
        arrived as [senders, length].
        """
        if self.via_host and flat.is_cuda:
            on_host = self.scatter_runs(flat.cpu(), length, senders)
            return lambda: on_host().to(flat.device)
        received = flat.new_empty(sum(senders), length)
        to_each = [length * senders[self.index]] * self.size
        from_each = [length * sends for sends in senders]
        pending = []
        if not self._relayed(flat.split(to_each), received.view(-1).split(from_each), length):
            with self._collective():
                pending.append(
                    dist.all_to_all_single(received.view(-1), flat, from_each, to_each, self.group, True)
                )
        return functools.partial(self._finish, pending, received)

    def gather_runs(self, flat: Tensor) -> Callable[[], Tensor]:
        """Start an all-gather in place: rank i has written the ith of `flat`'s equal runs. The result waits."""
        if self.size == 1 or not len(flat):
            return lambda: flat
        if self.via_host and flat.is_cuda:
            on_host = self.gather_runs(flat.cpu())
            return lambda: flat.copy_(on_host())
        runs, pending = flat.chunk(self.size), []
        if not self._relayed([runs[self.index]] * self.size, runs, len(runs[0])):
            with self._collective():
                if (
                    flat.is_cpu and self.size == 2
                ):  # a swap spares the two copies that Gloo's all-gather makes
                    mine, theirs = runs[self.index], runs[1 - self.index]
                    sizes = [0 if rank == self.index else len(mine) for rank in range(2)]
                    pending.append(dist.all_to_all_single(theirs, mine, sizes, sizes, self.group, True))
                else:
                    pending.append(_all_gather_into(flat, runs[self.index], self.group))
        return functools.partial(self._finish, pending, flat)

    def broadcast(self, flat: Tensor, source: int) -> None:
        """Give `flat` the values that it has on rank `source` of this axis."""
        if self.via_host and flat.is_cuda:
            on_host = flat.cpu()
            self.broadcast(on_host, source)
            flat.copy_(on_host)
        elif self.group and len(flat):
            with self._collective():
                self._wait(dist.broadcast(flat, group=self.group, async_op=True, group_src=source), flat)

    def _finish(self, pending: list[Any], result: Tensor) -> Tensor:
        with self._collective():
            for work in pending:
                self._wait(work, result)
        return result

    def _wait(self, work: Any, moved: Tensor) -> None:
        if self.watch and self.group and moved.is_cpu:
            self.watch.wait(work, self.group)
        else:
            work.wait()  # with NCCL the stream waits, and not the host

    @functools.cached_property
    def _relay(self) -> Tensor | None:
        """Bytes [2, sender, receiver, n]. Used in turn, so that a rank may write while others still read."""
        slot = max(RELAY_BYTES // self.size // 64, 1024) * 64
        shared = self.shared(2 * self.size**2 * slot, torch.uint8, torch.device("cpu"))
        return None if shared is None else shared.view(2, self.size, self.size, slot)

    def _relayed(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], longest: int) -> bool:
        """An all-to-all through shared memory, if there is any. No rank sends a run above `longest`."""
        if not incoming[0].is_cpu or self._relay is None:
            return False
        me, relay = self.index, self._relay.view(incoming[0].dtype)
        peers, size = [peer for peer in range(self.size) if peer != me], relay.shape[-1]
        incoming[me].copy_(outgoing[me])
        for start in range(0, longest, size):
            self._relay_turn ^= 1
            slots = relay[self._relay_turn]
            for peer in peers:
                piece = outgoing[peer][start : start + size]
                slots[me, peer, : len(piece)] = piece
            self.barrier()
            for peer in peers:
                piece = incoming[peer][start : start + size]
                piece.copy_(slots[peer, me, : len(piece)])
        return True

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's value. JSON and not pickle, so that a peer's bytes are never run."""
        text = json.dumps(value).encode()
        longest = int(self.all_gather(torch.tensor([len(text)])).max())
        rows = self.all_gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.numpy().tobytes()) for row in rows]

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every rank's JSON result of `work`. If it fails on any rank, all raise that error."""
        try:
            outcome: dict[str, Any] = {"result": work()}
        except (SamestepError, OSError) as error:
            if self.size == 1 and isinstance(error, SamestepError):
                raise
            outcome = {"error": str(error), "usage": isinstance(error, UsageError)}
        outcomes = self.gather_json(outcome)
        for outcome in outcomes:
            if "error" in outcome:
                raise (UsageError if outcome["usage"] else RunError)(outcome["error"])
        return [outcome["result"] for outcome in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Like `together`, but only the first rank does the work."""
        result: Any = self.together(work if self.index == 0 else lambda: None)[0]
        return result
