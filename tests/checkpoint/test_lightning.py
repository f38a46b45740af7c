"""`gpuarr.lightning.CheckpointIO`, under a real Trainer."""

import errno
import importlib
import logging
import os
import pickle
import threading
from concurrent.futures import Future

import pytest

import gpuarr
from gpuarr.api.saving import Save
from gpuarr.cli import main
from gpuarr.pending_saves import _Turn

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def pl(caplog):
    """Lightning takes seconds to import, which only the worker that runs these should spend."""
    pytest.importorskip("lightning")
    caplog.set_level(logging.ERROR, "lightning.pytorch")
    return importlib.import_module("tests.checkpoint.lightning_runs")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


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
def test_it_keeps_the_files_that_lightning_would(
    pl, torch, tmp_path, late_saves, settings, in_background
):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    pl.fit(callbacks := [pl.ModelCheckpoint(ours, **each) for each in settings])
    pl.fit([pl.ModelCheckpoint(theirs, **each) for each in settings], stock=True)
    expected = steps_in(theirs, lambda path: torch.load(path, weights_only=False))
    assert steps_in(ours, gpuarr.checkpoint.load) == expected
    assert len(late_saves) == in_background
    assert not any("file_exists" in vars(callback) for callback in callbacks)


def test_a_run_resumes_bit_for_bit(pl, torch, tmp_path):
    unbroken = pl.fit([pl.ModelCheckpoint(tmp_path / "a")], 5)
    pl.fit([pl.ModelCheckpoint(tmp_path / "b", save_last=True)], 2)
    resumed = pl.fit([pl.ModelCheckpoint(tmp_path / "b", save_last=True)], 5, resume="last")
    weights = [each.lightning_module.state_dict() for each in (unbroken, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_failed_save_fails_the_run_and_keeps_the_checkpoint_before_it(
    pl, tmp_path, late_saves, monkeypatch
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
        pl.fit([pl.ModelCheckpoint(tmp_path)], 2)
    assert steps_in(tmp_path, gpuarr.checkpoint.load) == {"epoch=0-step=2.ckpt": 2}


def test_a_save_that_the_user_asks_for_is_there_at_once(pl, tmp_path, late_saves):
    def save(trainer, model):
        trainer.save_checkpoint(path := tmp_path / "new" / f"step={trainer.global_step}.ckpt")
        assert path.exists()

    trainer = pl.fit([pl.ModelCheckpoint(tmp_path), pl.LambdaCallback(on_train_epoch_end=save)], 2)
    save(trainer, None)
    assert len(os.listdir(tmp_path / "new")) == 2


def test_a_save_waits_for_a_logger_or_a_subclass_that_uses_the_file(pl, tmp_path, late_saves):
    seen = []

    class Uploader(pl.DummyLogger):
        def after_save_checkpoint(self, callback):
            seen.append(os.path.exists(callback.best_model_path))

    class Copier(pl.ModelCheckpoint):
        def on_train_epoch_end(self, *arguments):
            super().on_train_epoch_end(*arguments)
            seen.append(os.path.exists(self.best_model_path))

    pl.fit([pl.ModelCheckpoint(tmp_path / "a")], 1, logger=Uploader())
    pl.fit([Copier(tmp_path / "b")], 1)
    assert seen == [True, True]
    pl.fit([pl.ModelCheckpoint(tmp_path / "c")], 1, logger=pl.DummyLogger())
    assert len(late_saves) == 1


def test_the_other_ranks_leave_fit_only_once_the_file_is_there(
    pl, tmp_path, late_saves, monkeypatch
):
    listings = []

    def barrier(*arguments):
        listings.append([path.name for path in tmp_path.glob("*.ckpt")])

    monkeypatch.setattr(pl.SingleDeviceStrategy, "barrier", barrier)
    pl.fit([pl.ModelCheckpoint(tmp_path)], 1)
    assert listings[-2:] == [[], ["epoch=0-step=2.ckpt"]]

    def fail(*arguments):
        listings.clear()
        raise OSError("on one rank")

    with pytest.raises(OSError, match="on one rank"):
        pl.fit([pl.ModelCheckpoint(tmp_path), pl.LambdaCallback(on_train_end=fail)], 1)
    assert not listings, "it would wait for ever"


def test_a_name_that_comes_back_outlives_its_removal(pl, tmp_path, late_saves, monkeypatch):
    monkeypatch.setattr(pl, "SCORES", [1.0, 2.0, 1.0])
    pl.fit([pl.ModelCheckpoint(tmp_path, "{score:.0f}", enable_version_counter=False)], 3)
    assert steps_in(tmp_path, gpuarr.checkpoint.load) == {"score=1.ckpt": 6}


def test_a_model_is_built_from_a_checkpoint(pl, tmp_path):
    trainer = pl.fit([pl.ModelCheckpoint(tmp_path)], 1)
    assert pl.as_the_manual_says(trainer).hparams == trainer.lightning_module.hparams


def test_a_hyperparameter_that_is_code_is_left_out(pl, torch, tmp_path):
    model = pl.Model(data=torch.ones(2), options=torch.nn.ReLU())
    with pytest.warns(UserWarning, match="'options' is left out.*ReLU"):
        trainer = pl.fit([pl.ModelCheckpoint(tmp_path)], 1, model=model)
    assert "options" in model.hparams
    loaded = pl.as_the_manual_says(trainer).hparams
    assert loaded.options is None and loaded.data.equal(torch.ones(2))


def test_omegaconfs_hyperparameters_are_saved_as_plain_values(pl, torch, tmp_path):
    create = pytest.importorskip("omegaconf").OmegaConf.create

    class Configured(pl.Model):
        def __init__(self, config):
            super(pl.Model, self).__init__()
            self.save_hyperparameters(config)
            self.layer = torch.nn.Linear(config["width"], 1)

    config = create({"n": 4, "model": {"width": "${n}", "sizes": [1]}, "odd": {"a": "${gone}"}})
    trainer = pl.fit([pl.ModelCheckpoint(tmp_path / "a")], 1, model=Configured(config.model))
    assert pl.as_the_manual_says(trainer, Configured).hparams == {"width": 4, "sizes": [1]}
    trainer = pl.fit(
        [pl.ModelCheckpoint(tmp_path / "b")], 1, model=pl.Model(4, config.odd, config.model)
    )
    loaded = pl.as_the_manual_says(trainer).hparams
    assert loaded == {"width": 4, "data": {"a": "${gone}"}, "options": {"width": 4, "sizes": [1]}}
    with pytest.raises(TypeError, match="to_container"):
        gpuarr.checkpoint.save({"config": config}, tmp_path / "c.h5")


def test_lightnings_own_checkpoint_resumes_once_it_is_converted(pl, tmp_path):
    unbroken = pl.fit([pl.ModelCheckpoint(tmp_path / "a", save_top_k=-1)], 3, stock=True)
    old, new = str(tmp_path / "a" / "epoch=0-step=2.ckpt"), str(tmp_path / "new.ckpt")
    with pytest.raises(gpuarr.UnsupportedError, match="gpuarr convert"):
        pl.fit([pl.ModelCheckpoint(tmp_path / "b")], 3, resume=old)
    assert main(["convert", old, new]) == 0
    resumed = pl.fit([pl.ModelCheckpoint(tmp_path / "b")], 3, resume=new)
    assert resumed.lightning_module.layer.weight.equal(unbroken.lightning_module.layer.weight)


def test_a_wrong_option_fails_before_training(pl):
    with pytest.raises(TypeError, match="codecs"):
        gpuarr.lightning.CheckpointIO(codecs="lz4")


def test_the_plugin_can_go_to_a_spawned_process(pl, torch, tmp_path):
    plugin = pickle.loads(pickle.dumps(gpuarr.lightning.CheckpointIO(codec="gzip")))
    plugin.save_checkpoint({"w": torch.ones(9)}, tmp_path / "a.ckpt")
    assert gpuarr.open(tmp_path / "a.ckpt")["w"]._stored().details()["codec"] == "gzip"
    assert plugin.load_checkpoint(tmp_path / "a.ckpt")["w"].equal(torch.ones(9))
    plugin.remove_checkpoint(tmp_path / "a.ckpt")
    assert not os.listdir(tmp_path)
