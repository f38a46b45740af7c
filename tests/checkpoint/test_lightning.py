"""`gpuarr.lightning.CheckpointIO`, under a real Trainer."""

import argparse
import errno
import logging
import os
import pathlib
import pickle
import threading
from concurrent.futures import Future

import pytest

import gpuarr
from gpuarr.api.saving import Save
from gpuarr.cli import main
from gpuarr.pending_saves import _Turn

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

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


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "lightning.pytorch")


def fit(callbacks, epochs=4, resume=None, stock=False, model=None, **options):
    torch.manual_seed(1 if resume else 0)
    trainer = lightning.Trainer(
        plugins=None if stock else gpuarr.lightning.CheckpointIO(sync=False, **options),
        callbacks=callbacks,
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = torch.utils.data.DataLoader(torch.arange(16.0).reshape(4, 4), 2)
    trainer.fit(model or Model(options=argparse.Namespace(lr=0.1)), batches, ckpt_path=resume)
    return trainer


@pytest.fixture
def late_saves(monkeypatch):
    """A background save is written only once the plugin, or a later save, waits for it."""
    is_awaited, background, write = threading.Event(), [], Save._write

    def late_write(job, path, *arguments):
        if threading.current_thread() is not threading.main_thread():
            background.append(path)
            is_awaited.wait()
        return write(job, path, *arguments)

    def releasing(wait):
        def call(*arguments):
            if threading.current_thread() is not threading.main_thread():
                return wait(*arguments)
            is_awaited.set()
            try:
                return wait(*arguments)
            finally:
                is_awaited.clear()

        return call

    monkeypatch.setattr(Save, "_write", late_write)
    monkeypatch.setattr(_Turn, "wait", releasing(_Turn.wait))
    monkeypatch.setattr(Future, "exception", releasing(Future.exception))
    yield background
    is_awaited.set()


def steps_in(folder, load):
    return {path.name: load(path)["global_step"] for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("settings", "in_background"),
    [
        ([{}], 4),
        ([{"monitor": "score", "save_top_k": 2, "save_last": True}], 5),
        ([{"monitor": "score", "save_top_k": 2, "filename": "{epoch}-{score}"}], 3),
        ([{"monitor": "score", "save_top_k": 3, "filename": "same"}], None),
        ([{"save_top_k": -1, "filename": "{epoch}", "every_n_train_steps": 1}], 4),
        ([{"monitor": "score"}, {"monitor": "other"}], 0),
        ([{"save_last": "link"}], 1),
    ],
)
def test_it_keeps_the_files_that_lightning_would(tmp_path, late_saves, settings, in_background):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    fit([ModelCheckpoint(ours, **each) for each in settings])
    fit([ModelCheckpoint(theirs, **each) for each in settings], stock=True)
    expected = steps_in(theirs, lambda path: torch.load(path, weights_only=False))
    assert steps_in(ours, gpuarr.checkpoint.load) == expected
    assert in_background is None or len(late_saves) == in_background


def test_a_run_resumes_bit_for_bit(tmp_path):
    unbroken = fit([ModelCheckpoint(tmp_path / "a")], 5)
    fit([ModelCheckpoint(tmp_path / "b", save_last=True)], 2)
    resumed = fit([ModelCheckpoint(tmp_path / "b", save_last=True)], 5, resume="last")
    weights = [each.lightning_module.state_dict() for each in (unbroken, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_failed_save_fails_the_run_and_keeps_the_checkpoint_before_it(
    tmp_path, late_saves, monkeypatch
):
    write = Save._write

    def fail_at_the_second(job, path, *arguments):
        report = write(job, path, *arguments)
        if "epoch=0" not in path:
            os.remove(path)
            raise OSError(errno.ENOSPC, "full")
        return report

    monkeypatch.setattr(Save, "_write", fail_at_the_second)
    with pytest.raises(OSError, match="full"):
        fit([ModelCheckpoint(tmp_path)], 2)
    assert steps_in(tmp_path, gpuarr.checkpoint.load) == {"epoch=0-step=2.ckpt": 2}


def test_a_save_that_the_user_asks_for_is_there_at_once(tmp_path, late_saves):
    def save(trainer, model):
        trainer.save_checkpoint(path := tmp_path / "new" / f"step={trainer.global_step}.ckpt")
        assert path.exists()

    trainer = fit([ModelCheckpoint(tmp_path), LambdaCallback(on_train_epoch_end=save)], 2)
    save(trainer, None)
    assert len(os.listdir(tmp_path / "new")) == 2


def test_a_model_is_built_from_a_checkpoint_as_the_manual_says(tmp_path):
    trainer = fit([ModelCheckpoint(tmp_path)], 1)
    state = gpuarr.checkpoint.load(trainer.checkpoint_callback.best_model_path, "cpu")
    model = Model(**state["hyper_parameters"])
    model.load_state_dict(state["state_dict"])
    assert model.hparams == trainer.lightning_module.hparams
    torch.save(state, tmp_path / "model.ckpt")
    for each in (model, Model.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=False)):
        assert each.layer.weight.equal(trainer.lightning_module.layer.weight)


def test_lightnings_own_checkpoint_resumes_once_it_is_converted(tmp_path):
    unbroken = fit([ModelCheckpoint(tmp_path / "a", save_top_k=-1)], 3, stock=True)
    old, new = str(tmp_path / "a" / "epoch=0-step=2.ckpt"), str(tmp_path / "new.ckpt")
    with pytest.raises(gpuarr.UnsupportedError, match="gpuarr convert"):
        fit([ModelCheckpoint(tmp_path / "b")], 3, resume=old)
    assert main(["convert", old, new]) == 0
    resumed = fit([ModelCheckpoint(tmp_path / "b")], 3, resume=new)
    assert resumed.lightning_module.layer.weight.equal(unbroken.lightning_module.layer.weight)


def test_bad_input_names_its_way_out(tmp_path):
    with pytest.raises(TypeError, match="codecs"):
        gpuarr.lightning.CheckpointIO(codecs="lz4")
    with pytest.raises(TypeError, match=r"(?s)\['options'\].*ignore="):
        fit([ModelCheckpoint(tmp_path)], 1, model=Model(options=torch.nn.ReLU))


def test_the_plugin_can_go_to_a_spawned_process(tmp_path):
    plugin = pickle.loads(pickle.dumps(gpuarr.lightning.CheckpointIO(codec="gzip")))
    plugin.save_checkpoint({"w": torch.ones(9)}, tmp_path / "a.ckpt")
    assert gpuarr.open(tmp_path / "a.ckpt")["w"]._stored().details()["codec"] == "gzip"
    assert plugin.load_checkpoint(tmp_path / "a.ckpt")["w"].equal(torch.ones(9))
    plugin.remove_checkpoint(tmp_path / "a.ckpt")
    assert not os.listdir(tmp_path)
