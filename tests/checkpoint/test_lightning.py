"""`gpuarr.lightning.CheckpointIO`, under a real Trainer."""

import argparse
import errno
import io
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
from lightning.pytorch.loggers.logger import DummyLogger  # noqa: E402
from lightning.pytorch.strategies import SingleDeviceStrategy  # noqa: E402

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
        ([{"monitor": "score", "save_top_k": 2, "save_last": True}], 6),
        ([{"monitor": "score", "save_top_k": 2, "filename": "{epoch}-{score}"}], 3),
        ([{"monitor": "score", "save_top_k": 3, "filename": "same"}], 4),
        ([{"save_top_k": -1, "filename": "{epoch}", "every_n_train_steps": 1}], 8),
        ([{"monitor": "score"}, {"monitor": "other"}], 5),
        ([{"monitor": "score", "filename": "best", "save_weights_only": True}], 3),
        ([{"save_last": "link"}], 0),
    ],
)
def test_it_keeps_the_files_that_lightning_would(tmp_path, late_saves, settings, in_background):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    fit(callbacks := [ModelCheckpoint(ours, **each) for each in settings])
    fit([ModelCheckpoint(theirs, **each) for each in settings], stock=True)
    expected = steps_in(theirs, lambda path: torch.load(path, weights_only=False))
    assert steps_in(ours, gpuarr.checkpoint.load) == expected
    assert len(late_saves) == in_background
    assert not any("file_exists" in vars(callback) for callback in callbacks)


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


def test_a_save_waits_for_a_logger_or_a_subclass_that_uses_the_file(tmp_path, late_saves):
    seen = []

    class Uploader(DummyLogger):
        def after_save_checkpoint(self, callback):
            seen.append(os.path.exists(callback.best_model_path))

    class Copier(ModelCheckpoint):
        def on_train_epoch_end(self, *arguments):
            super().on_train_epoch_end(*arguments)
            seen.append(os.path.exists(self.best_model_path))

    fit([ModelCheckpoint(tmp_path / "a")], 1, logger=Uploader())
    fit([Copier(tmp_path / "b")], 1)
    assert seen == [True, True]
    fit([ModelCheckpoint(tmp_path / "c")], 1, logger=DummyLogger())
    assert len(late_saves) == 1


def test_the_other_ranks_leave_fit_only_once_the_file_is_there(tmp_path, late_saves, monkeypatch):
    listings = []

    def barrier(*arguments):
        listings.append([path.name for path in tmp_path.glob("*.ckpt")])

    monkeypatch.setattr(SingleDeviceStrategy, "barrier", barrier)
    fit([ModelCheckpoint(tmp_path)], 1)
    assert listings[-2:] == [[], ["epoch=0-step=2.ckpt"]]

    def fail(*arguments):
        listings.clear()
        raise OSError("on one rank")

    with pytest.raises(OSError, match="on one rank"):
        fit([ModelCheckpoint(tmp_path), LambdaCallback(on_train_end=fail)], 1)
    assert not listings, "it would wait for ever"


def test_a_name_that_comes_back_outlives_its_removal(tmp_path, late_saves, monkeypatch):
    monkeypatch.setitem(globals(), "SCORES", [1.0, 2.0, 1.0])
    fit([ModelCheckpoint(tmp_path, "{score:.0f}", enable_version_counter=False)], 3)
    assert steps_in(tmp_path, gpuarr.checkpoint.load) == {"score=1.ckpt": 6}


def as_the_manual_says(trainer, kind=Model, **arguments):
    buffer = io.BytesIO()
    torch.save(gpuarr.checkpoint.load(trainer.checkpoint_callback.best_model_path), buffer)
    buffer.seek(0)
    model = kind.load_from_checkpoint(buffer, weights_only=False, **arguments)
    assert model.layer.weight.equal(trainer.lightning_module.layer.weight)
    return model


def test_a_model_is_built_from_a_checkpoint(tmp_path):
    trainer = fit([ModelCheckpoint(tmp_path)], 1)
    assert as_the_manual_says(trainer).hparams == trainer.lightning_module.hparams


def test_a_hyperparameter_that_is_code_is_left_out(tmp_path):
    model = Model(data=torch.ones(2), options=torch.nn.ReLU())
    with pytest.warns(UserWarning, match="'options' is left out.*ReLU"):
        trainer = fit([ModelCheckpoint(tmp_path)], 1, model=model)
    assert "options" in model.hparams
    loaded = as_the_manual_says(trainer).hparams
    assert loaded.options is None and loaded.data.equal(torch.ones(2))


def test_omegaconfs_hyperparameters_are_saved_as_plain_values(tmp_path):
    create = pytest.importorskip("omegaconf").OmegaConf.create

    class Configured(Model):
        def __init__(self, config):
            super(Model, self).__init__()
            self.save_hyperparameters(config)
            self.layer = torch.nn.Linear(config["width"], 1)

    config = create({"n": 4, "model": {"width": "${n}", "sizes": [1]}, "odd": {"a": "${gone}"}})
    trainer = fit([ModelCheckpoint(tmp_path / "a")], 1, model=Configured(config.model))
    assert as_the_manual_says(trainer, Configured).hparams == {"width": 4, "sizes": [1]}
    trainer = fit([ModelCheckpoint(tmp_path / "b")], 1, model=Model(4, config.odd, config.model))
    loaded = as_the_manual_says(trainer).hparams
    assert loaded == {"width": 4, "data": {"a": "${gone}"}, "options": {"width": 4, "sizes": [1]}}
    with pytest.raises(TypeError, match="to_container"):
        gpuarr.checkpoint.save({"config": config}, tmp_path / "c.h5")


def test_lightnings_own_checkpoint_resumes_once_it_is_converted(tmp_path):
    unbroken = fit([ModelCheckpoint(tmp_path / "a", save_top_k=-1)], 3, stock=True)
    old, new = str(tmp_path / "a" / "epoch=0-step=2.ckpt"), str(tmp_path / "new.ckpt")
    with pytest.raises(gpuarr.UnsupportedError, match="gpuarr convert"):
        fit([ModelCheckpoint(tmp_path / "b")], 3, resume=old)
    assert main(["convert", old, new]) == 0
    resumed = fit([ModelCheckpoint(tmp_path / "b")], 3, resume=new)
    assert resumed.lightning_module.layer.weight.equal(unbroken.lightning_module.layer.weight)


def test_a_wrong_option_fails_before_training():
    with pytest.raises(TypeError, match="codecs"):
        gpuarr.lightning.CheckpointIO(codecs="lz4")


def test_the_plugin_can_go_to_a_spawned_process(tmp_path):
    plugin = pickle.loads(pickle.dumps(gpuarr.lightning.CheckpointIO(codec="gzip")))
    plugin.save_checkpoint({"w": torch.ones(9)}, tmp_path / "a.ckpt")
    assert gpuarr.open(tmp_path / "a.ckpt")["w"]._stored().details()["codec"] == "gzip"
    assert plugin.load_checkpoint(tmp_path / "a.ckpt")["w"].equal(torch.ones(9))
    plugin.remove_checkpoint(tmp_path / "a.ckpt")
    assert not os.listdir(tmp_path)
