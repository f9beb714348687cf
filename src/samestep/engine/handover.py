"""Moving a run's state from one engine to the next, where a replay reaches a phase with another recipe."""

import torch

from samestep.engine.engine import Engine
from samestep.engine.weights import full_tensors


class Handover:
    """A copy of this rank's master weights and optimizer state on the host, so that their engine can be freed."""

    def __init__(self, engine: Engine) -> None:
        self.partition, self.counts = engine.partition, engine.update.counts
        self.state = {
            kind: [(shard, values.to("cpu", copy=True)) for shard, values in shards]
            for kind, shards in engine.state(engine.partition.unique_shards(engine.mesh.rank)).items()
        }

    def give_to(self, engine: Engine) -> None:
        """Collective. The new engine may slice tensors otherwise, so each passes through whole, one at a time.

        State that only the new optimizer has, as when SGD gains momentum, stays at zero.
        """
        mesh = engine.mesh
        wanted = engine.state(engine.partition.updated(mesh.rank))
        for kind in sorted(wanted.keys() & self.state.keys()):
            held = mesh.world.gather_json([shard.name for shard, _ in self.state[kind]])
            names = {name for theirs in held for name in theirs}
            for tensor in self.partition.tensors:
                if tensor.name not in names:
                    continue
                mine = [
                    (shard, values.to(mesh.device))
                    for shard, values in self.state[kind]
                    if shard.name == tensor.name
                ]
                whole = torch.empty(tensor.full_shape, device=mesh.device)
                for _, gathered in full_tensors(mesh, self.partition, mine, [tensor.name]):  # on rank 0
                    whole.copy_(gathered)
                mesh.world.broadcast(whole.view(-1), 0)
                for shard, values in wanted[kind]:
                    if shard.name == tensor.name:
                        values.copy_(shard.take(whole))
        engine.publish()
        engine.update.counts = self.counts
