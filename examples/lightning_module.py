"""Lightning with one hash on any number of devices. Needs `pip install samestep[lightning]`.

python examples/lightning_module.py --devices 3
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samestep
from samestep.lightning import Strategy


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 8))

    def training_step(self, batch):
        inputs, labels = batch
        loss = F.cross_entropy(self.layers(inputs), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        inputs, labels = batch
        self.log("accuracy", (self.layers(inputs).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.03)


def loader(count, **options):
    """The label is the place of the largest input."""
    inputs = torch.randn(count, 8)
    return DataLoader(TensorDataset(inputs, inputs.argmax(1)), **options)


def main(devices, epochs=3):
    lightning.seed_everything(0)
    model = Classifier()
    trainer = lightning.Trainer(
        strategy=Strategy(batch=48, micro_batch=16),
        devices=devices,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, loader(500, shuffle=True), loader(200, batch_size=50))
    accuracy = trainer.callback_metrics["accuracy"].item()
    trainer.print(f"accuracy {accuracy:.3f}  weights {samestep.weights_sha256(model)}")
    return accuracy, samestep.weights_sha256(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=1)
    main(parser.parse_args().devices)
