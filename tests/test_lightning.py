"""The drop-in strategy for Lightning."""

import runpy
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from stepper.support import in_a_group, network, samples
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from samestep import RunError, UsageError, weights_sha256
from samestep.engine import guards
from samestep.lightning import Strategy

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Rows(Logger):
    """Keeps what is logged, on every rank."""

    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})

    def log_hyperparams(self, params):
        pass


class Classifier(lightning.LightningModule):
    """Rows of the first class are not targets, so micro-batches have unequal counts."""

    def __init__(self, noisy):
        super().__init__()
        self.layers, self.noisy = network(nn.Dropout(0.3 * noisy)), noisy
        self.seen, self.checked = torchmetrics.SumMetric(), torchmetrics.SumMetric()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0].add_(0.1 * self.noisy * torch.randn(4)), batch[1]

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        loss, count = F.cross_entropy(self.layers(inputs), labels, ignore_index=0), (labels != 0).sum()
        self.seen.update(len(inputs))
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=count)
        self.log_dict({"rows": float(len(inputs))}, reduce_fx="sum", batch_size=1)
        self.log("seen", self.seen, on_step=False, on_epoch=True, batch_size=1)
        return {"loss": loss, "count": count, "twice": 2 * loss.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert batch[0].shape[1] == 4 and outputs["twice"].item() == pytest.approx(
            2 * outputs["loss"].item(), nan_ok=True
        )

    def validation_step(self, batch, batch_idx):
        self.checked.update(len(batch[0]))
        self.log("checked", self.checked)
        self.log("val_loss", F.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(out, noisy=True, kind=Classifier, stock=None, batch=10, resume=None, loader=None, **options):
    """An epoch of 22 rows ends in a step of 2, which leaves ranks idle."""
    model, logger, ranks = kind(noisy), Rows(), dist.get_world_size()
    settings = {"max_epochs": 3, "gradient_clip_val": 0.5, "log_every_n_steps": 1, "logger": logger}
    settings |= {"callbacks": [ModelCheckpoint(out, "{step}", save_top_k=-1, every_n_train_steps=1)]}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(strategy=stock or Strategy(batch, 3), devices=ranks, **settings | options)
    loader = loader or DataLoader(samples(), batch // ranks if stock else 1, shuffle=noisy)
    trainer.fit(model, loader, DataLoader(samples(7), 4), ckpt_path=resume)
    return weights_sha256(model), logger.rows


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed", "limit_train_batches": 2}])
def test_one_hash_and_one_log_on_any_ranks_and_across_a_resume(tmp_path, options):
    expected = in_a_group(1, fit, tmp_path / "1", **options)
    assert in_a_group(2, fit, tmp_path / "2", **options) == expected
    assert in_a_group(3, fit, tmp_path / "3", **options) == expected
    for ranks, step in [(3, 3), (1, 4)]:  # one ends an epoch, and the other is within one
        resume = tmp_path / f"2/step={step}.ckpt"
        assert in_a_group(ranks, fit, tmp_path / "resumed", resume=resume, **options)[0] == expected[0]


def test_a_resume_under_max_steps_from_an_epochs_end_adds_no_step_to_that_epoch(tmp_path):
    def run(steps, resume=None):
        saving = ModelCheckpoint(tmp_path / str(steps), "last")
        return fit(tmp_path, resume=resume, max_steps=steps, limit_val_batches=0, callbacks=[saving])[0]

    in_a_group(1, run, 3)
    assert in_a_group(2, run, 8, tmp_path / "3/last.ckpt") == in_a_group(1, run, 8)


def test_a_grad_scaler(tmp_path):
    def run():
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**18))
        return fit(tmp_path, plugins=[precision], logger=False)[0], precision.scaler.get_scale()

    weights, scale = in_a_group(1, run)
    assert in_a_group(3, run) == (weights, scale)
    assert scale < 2.0**18 and weights != weights_sha256(Classifier(True))


def test_it_follows_stock_lightning_in_one_process(tmp_path):
    ours, stock = in_a_group(3, fit, tmp_path, False)[1], in_a_group(1, fit, tmp_path, False, stock="auto")[1]
    assert len(ours) == len(stock) == 9 + 3 + 3
    for mine, theirs in zip(ours, stock, strict=True):
        assert mine == pytest.approx(theirs, rel=1e-5)


def test_stock_ddp_gives_several_hashes(tmp_path):
    assert len({in_a_group(ranks, fit, tmp_path, stock="ddp", logger=False)[0] for ranks in (1, 2)}) == 2


def test_the_example_learns_with_one_hash():
    main = runpy.run_path(Path(__file__).parents[1] / "examples" / "lightning_module.py")["main"]
    accuracy, weights = in_a_group(1, main, 1)
    assert accuracy > 0.6 and in_a_group(2, main, 2) == (accuracy, weights)  # by chance, 0.125


class Manual(Classifier):
    automatic_optimization = False


class OwnBackward(Classifier):
    def backward(self, loss):
        loss.backward(retain_graph=True)


class WarmsUp(Classifier):
    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.layers(batch[0]).mean() * min(1, self.calls / 20)


class Mixes(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].mul_(0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches counts per device"),
        ({"kind": Manual, "gradient_clip_val": None}, "automatic_optimization=False"),
        ({"kind": OwnBackward}, "overrides backward"),
        ({"kind": WarmsUp}, "the same micro-batch gave a loss of"),
        ({"kind": Mixes}, "on_train_batch_start changed the batch"),
        ({"loader": [DataLoader(samples())] * 2}, "takes one DataLoader"),
        (
            {"loader": DataLoader(samples(), sampler=DistributedSampler(samples(), 1, 0))},
            "DistributedSampler",
        ),
        ({"loader": DataLoader(samples(), batch_sampler=[[0, 1], [2]])}, "makes batches of its own"),
    ],
)
def test_settings_that_cannot_be_exact_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        in_a_group(1, fit, tmp_path, **options)


def test_a_resume_with_another_batch_or_other_data_is_refused(tmp_path):
    in_a_group(1, fit, tmp_path, max_steps=1)
    with pytest.raises(UsageError, match="batch was 10, now 8"):
        in_a_group(1, fit, tmp_path, batch=8, resume=tmp_path / "step=1.ckpt")
    (data := samples()).tensors[1][7] += 1
    with pytest.raises(UsageError, match="the data has changed"):
        in_a_group(1, fit, tmp_path, loader=DataLoader(data, shuffle=True), resume=tmp_path / "step=1.ckpt")


class Plateau(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        # No epoch is good enough, so each after the first halves the rate.
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.9
        )
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "val_loss"}


def test_a_resume_takes_the_plateau_step_that_came_after_the_checkpoint(tmp_path):
    def run(resume=None):
        saving = ModelCheckpoint(tmp_path / str(resume), "{epoch}", save_top_k=-1)
        return fit(tmp_path, kind=Plateau, resume=resume and tmp_path / "None" / resume, callbacks=[saving])[
            0
        ]

    assert in_a_group(1, run) == in_a_group(2, run, "epoch=1.ckpt")


class Growing(Classifier):
    on_train_batch_end = lightning.LightningModule.on_train_batch_end

    def train_dataloader(self):
        return DataLoader(torch.arange([8, 24, 14][self.current_epoch]), shuffle=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch

    def training_step(self, batch, batch_idx):
        SEEN.extend((self.current_epoch, index) for index in batch.tolist())
        return self.layers(batch[:, None].expand(-1, 4) / 24).square().mean()


SEEN = []


def test_epochs_of_unlike_length_each_see_every_sample_once(tmp_path):
    def run(resume=None):
        model, saving = (
            Growing(True),
            ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1),
        )
        options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0, **QUIET}
        trainer = lightning.Trainer(
            strategy=Strategy(4, 2), devices=dist.get_world_size(), callbacks=[saving], **options
        )
        trainer.fit(model, ckpt_path=resume)
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, SEEN)
        return weights_sha256(model), sorted(each for theirs in everyones for each in theirs)

    weights, seen = in_a_group(2, run)
    assert seen == [(epoch, index) for epoch, size in enumerate([8, 24, 14]) for index in range(size)]
    for step in (2, 5):  # one ends an epoch, and the other is within one
        assert in_a_group(1, run, tmp_path / f"step={step}.ckpt")[0] == weights


class Measured(Classifier):
    def __init__(self, noisy):
        super().__init__(noisy)
        self.accuracy, self.area = (
            torchmetrics.Accuracy("multiclass", num_classes=3),
            torchmetrics.AUROC("binary"),
        )

    def training_step(self, batch, batch_idx):
        logits = self.layers(batch[0])
        self.accuracy(logits, batch[1])
        self.area(logits[:, 0].sigmoid(), target=batch[1] == 0)
        self.log_dict({"accuracy": self.accuracy, "area": self.area}, on_step=True)
        return {"loss": (loss := F.cross_entropy(logits, batch[1])), "twice": 2 * loss.detach()}


@pytest.mark.parametrize("forks", [True, False])
def test_a_metric_logged_at_each_step_is_the_whole_batchs(tmp_path, monkeypatch, forks):
    monkeypatch.setattr(guards, "can_fork", lambda device: forks)
    options = {"kind": Measured, "noisy": False, "max_epochs": 1}
    ours, stock = (
        in_a_group(3, fit, tmp_path, **options)[1],
        in_a_group(1, fit, tmp_path, stock="auto", **options)[1],
    )
    assert len({row.get("accuracy") for row in stock}) > 2
    for mine, theirs in zip(ours, stock, strict=True):
        assert mine == pytest.approx(theirs, rel=1e-5)


class Normalised(Classifier):
    on_train_batch_end = lightning.LightningModule.on_train_batch_end

    def __init__(self, noisy):
        super().__init__(noisy)
        self.layers = nn.Sequential(nn.BatchNorm1d(4), self.layers)

    def on_fit_end(self):
        self.logger.rows.append(self.layers[0].running_mean.tolist())


def test_stochastic_weight_averaging_measures_batch_norm_on_all_samples(tmp_path):
    def run():
        averaging = StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)
        options = {"loader": DataLoader(samples(18)), "callbacks": [averaging], "enable_checkpointing": False}
        weights, rows = fit(tmp_path, False, Normalised, batch=6, **options)
        return weights, rows[-1]

    weights, mean = in_a_group(1, run)
    assert mean == pytest.approx(samples(18)[:][0].mean(0).tolist(), abs=1e-6)
    assert in_a_group(2, run) == (weights, mean)


class Parts(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            self.layers[0].bias.data += self.global_rank


@pytest.mark.parametrize("options", [{}, {"callbacks": [], "enable_checkpointing": False}])
def test_ranks_that_have_parted_are_noticed_and_not_saved(tmp_path, options):
    with pytest.raises(RunError, match="differs between ranks 0 and 1"):
        in_a_group(2, fit, tmp_path, kind=Parts, max_epochs=1, **options)
    assert not (tmp_path / "step=2.ckpt").exists()
