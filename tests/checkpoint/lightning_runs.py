"""A small Lightning model, and the runs that test_lightning.py makes with it."""

import argparse
import io
import pathlib

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint  # noqa: F401
from lightning.pytorch.loggers.logger import DummyLogger  # noqa: F401
from lightning.pytorch.strategies import SingleDeviceStrategy  # noqa: F401

import gpuarr

SCORES = [3.0, 1.0, 4.0, 0.5, 2.0, 0.7]  # by epoch


class Model(lightning.LightningModule):
    def __init__(self, width=4, data=pathlib.Path("data"), options=None):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch, index):
        self.log("score", SCORES[self.current_epoch])
        self.log("other", -SCORES[self.current_epoch])
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(callbacks, epochs=4, resume=None, stock=False, model=None, logger=False, **options):
    torch.manual_seed(1 if resume else 0)
    trainer = lightning.Trainer(
        plugins=None if stock else gpuarr.lightning.CheckpointIO(sync=False, **options),
        callbacks=callbacks,
        max_epochs=epochs,
        accelerator="cpu",
        logger=logger,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = torch.utils.data.DataLoader(torch.arange(16.0).reshape(4, 4), 2)
    trainer.fit(model or Model(options=argparse.Namespace(lr=0.1)), batches, ckpt_path=resume)
    return trainer


def as_the_manual_says(trainer, kind=Model, **arguments):
    buffer = io.BytesIO()
    torch.save(gpuarr.checkpoint.load(trainer.checkpoint_callback.best_model_path), buffer)
    buffer.seek(0)
    model = kind.load_from_checkpoint(buffer, weights_only=False, **arguments)
    assert model.layer.weight.equal(trainer.lightning_module.layer.weight)
    return model
