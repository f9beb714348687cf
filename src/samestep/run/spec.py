"""A run's plan: everything that is settled before a rank starts. `plan.py` makes it."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from samestep.checkpoint.hf_files import Files
from samestep.checkpoint.manifest import Manifest
from samestep.checkpoint.model_file import model_path
from samestep.checkpoint.saved import SavedModel
from samestep.config.file import Record
from samestep.config.flags import Settings, TrainConfig
from samestep.config.history import History, index_at
from samestep.config.objective import identity_of
from samestep.config.recipe import recipe_of
from samestep.data.corpus import Corpus
from samestep.data.mixture import Mixture
from samestep.models.spec import ModelSpec
from samestep.objectives import rewards
from samestep.optim.schedule import learning_rate
from samestep.run import run_folder
from samestep.run.data import RunData


@dataclass(frozen=True)
class RunSpec:
    """`config`, `corpus` and `model` are those of the last phase. `at` gives another phase's config and model."""

    config: TrainConfig  # resolved
    corpus: Corpus
    model: ModelSpec
    history: History
    models: tuple[ModelSpec, ...]  # one for each phase
    record: Record
    data: RunData
    device: str
    ranks: int
    first_step: int = 1  # the first that this command expects to take
    out: Path | None = None
    resume: bool = False
    stop_after: int | None = None
    pretrained: SavedModel | None = None
    slices_from_tp: bool = False
    parent: Manifest | None = None  # where a branch starts until it has a checkpoint of its own
    hf_files: Files = field(default_factory=dict)  # what an export will give back
    named_rewards: tuple[str, ...] = ()  # the --reward of this very command, which alone may run

    @property
    def recipe(self) -> Settings:
        fingerprints = {"tokenizer": self.corpus.tokenizer.fingerprint, **self.model.fingerprints()}
        return fingerprints | recipe_of(self.config, self.record)

    def at(self, step: int) -> "RunSpec":
        """Return the run with the config and the model under which this step is taken, on today's layout."""
        index = index_at(self.history, step)
        if index == len(self.history) - 1:
            return self
        config = replace(self.history[index].config, layout=self.config.layout, output=self.config.output)
        return replace(self, config=config, model=self.models[index])

    @property
    def reward_code(self) -> tuple[str, ...]:
        return rewards.code_for(self.config.tuning.reward, self.named_rewards)

    @property
    def changed_rewards(self) -> list[str]:
        """The functions that stand in for others of their names, as they may in a replay."""
        pairs = zip(self.reward_code, self.config.tuning.reward, strict=True)
        return [rewards.target_of(now) for now, was in pairs if identity_of(now) != identity_of(was)]

    @property
    def micro_batch(self) -> int:
        assert self.config.step.micro_batch
        return self.config.step.micro_batch

    @property
    def micro_batches(self) -> int:
        return -(-self.config.step.sequences // self.micro_batch)

    @property
    def best_path(self) -> Path:
        assert self.out
        return model_path(Path(self.config.output.ckpt or self.out / run_folder.BEST))

    def moved_to(self, out: Path) -> "RunSpec":
        """Return the same run after its folder has moved, with a --ckpt that was inside it."""
        assert self.out
        ckpt, old = self.config.output.ckpt, os.path.abspath(self.out)
        if ckpt and Path(ckpt).is_relative_to(old):
            ckpt = os.path.abspath(out / Path(ckpt).relative_to(old))
        return replace(
            self, out=out, config=replace(self.config, output=replace(self.config.output, ckpt=ckpt))
        )

    def learning_rate(self, step: int) -> float:
        config = self.at(step).config
        return learning_rate(config.update, step, config.step.steps, config.kernels.portable)

    def leaves_out(self, step: int) -> bool:
        return step in self.at(step).config.step.skip_steps

    def dataset(self) -> Mixture:
        return Mixture(self.data.phases)
