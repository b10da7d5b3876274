"""A classifier with BatchNorm, in Lightning.

ssp-run -n 4 examples/train_lightning.py runs --epochs 2
ssp-run -n 4 examples/train_lightning.py runs --epochs 4 --resume
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ssp_coll
from ssp_coll.torch.lightning import WeakStrategy


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        wrong = self.net(batch[0]).argmax(dim=1) != batch[1]
        self.log("error", wrong.float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def points(count, seed):
    """Points in a plane, labelled by their quadrant's sign. Lightning deals them out."""
    x = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, (x.prod(dim=1) > 0).long()), batch_size=32)


def main(argv=None):
    parser = argparse.ArgumentParser(description="Lightning on stale updates.")
    parser.add_argument("folder", help="for the checkpoints")
    parser.add_argument("--staleness", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args(argv)

    trainer = lightning.Trainer(
        strategy=WeakStrategy(staleness=args.staleness),
        devices=ssp_coll.init().size,
        max_epochs=args.epochs,
        callbacks=[ModelCheckpoint(args.folder, save_last=True)],
        logger=False,
        enable_progress_bar=False,
    )
    last = "last" if args.resume else None
    trainer.fit(Classifier(), points(1920, 0), points(384, 1), ckpt_path=last)
    if trainer.is_global_zero:
        print(f"step {trainer.global_step} test error {trainer.callback_metrics['error']:.3f}")
    return trainer


if __name__ == "__main__":
    main()
