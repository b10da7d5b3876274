"""The examples and a stock DDP script, in one job of ssp-run, since the imports are slow."""

import contextlib
import io
import os
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

import ssp_coll
from ssp_coll import UsageError
from support.ranks import Job

torch = pytest.importorskip("torch", reason="PyTorch is not installed: pip install torch")

import torch.distributed as dist  # noqa: E402

import ssp_coll.torch  # noqa: E402
from pytorch.replicas import assert_level, gloo, stock_ddp_losses  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def job():
    prefix = ["env", "GLOO_SOCKET_IFNAME=lo", "SSP_SOCKET_IFNAME=lo", "HF_HUB_OFFLINE=1"]
    with Job(2, launcher="ssp-run", join=False, prefix=prefix) as job:
        yield job
        job.end()
        assert job.statuses() == [0]


def values(job, function, *args):
    """As `run`, but the frameworks may warn."""
    outcomes = job.attempt(function, *args)
    assert not any(each.error for each in outcomes), "\n".join(each.traceback for each in outcomes)
    return [each.value for each in outcomes]


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason="pip install --group pytorch")


def compare_with_gloo(rank):
    theirs = stock_ddp_losses(gloo())
    assert stock_ddp_losses(None) == pytest.approx(theirs, rel=1e-4)
    assert dist.get_backend() == "ssp"


def test_a_stock_script_has_gloos_losses(job):
    job.run(compare_with_gloo)


def run_plain_example(rank):
    with mock.patch.object(sys, "argv", [""]), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / "train_torch.py"))["optimizer"].close()
    return output.getvalue()


def test_the_example_learns(job):
    output, _ = job.run(run_plain_example)
    assert float(re.search(r"epoch 4 test error (\S+)", output)[1]) < 0.05


@contextlib.contextmanager
def watching(model_class, comm):
    """Notes the training batches. Rank 0 must get two steps ahead, and evaluation be level."""
    batches, evaluations, original = [], [], model_class.forward

    def watched(model, *args, **kwargs):
        if model.training:
            batches.append(args[0] if args else kwargs["input_ids"])
            if len(batches) == (7, 5)[comm.rank]:
                comm.barrier()
        else:
            assert_level(comm, model.state_dict().values())
            evaluations.append(len(batches))
        return original(model, *args, **kwargs)

    watched.__wrapped__ = original
    with mock.patch.object(model_class, "forward", watched):
        yield batches, evaluations


def assert_different_on_each_rank(batch):
    dist.all_gather_object(batches := [None, None], batch.tolist())
    assert batches[0] != batches[1]


def run_trainer_example(rank, folder):
    from safetensors.torch import load_file
    from torch.nn.parallel import DistributedDataParallel

    example, comm = runpy.run_path(str(EXAMPLES / "train_trainer.py")), ssp_coll.init()
    model_class, saved = example["GPT2LMHeadModel"], {}
    save = example["WeakTrainer"]._save_rng_state

    def note_weights(trainer, path):
        assert isinstance(trainer.model_wrapped, DistributedDataParallel)
        assert not trainer.model_wrapped.require_backward_grad_sync
        saved[path] = trainer.model.transformer.wpe.weight.clone()
        save(trainer, path)

    with (
        watching(model_class, comm) as (batches, evaluations),
        mock.patch.object(example["WeakTrainer"], "_save_rng_state", note_weights),
    ):
        example["main"]([folder, "--steps=20"])
        comm.barrier()
        trainer = example["main"]([folder, "--steps=35", "--resume"])
    assert (len(batches), evaluations[0], trainer.state.global_step) == (35, 20, 35)
    assert_different_on_each_rank(batches[0])
    assert_level(comm, trainer.model.parameters())
    assert len(saved) == 4
    for path, weight in saved.items():
        assert torch.equal(load_file(f"{path}/model.safetensors")["transformer.wpe.weight"], weight)
    assert trainer.evaluate()["eval_loss"] < 1  # from 3.5

    with pytest.raises(UsageError, match="local_seconds"):
        example["WeakTrainer"](weak_options={"local_seconds": 1})
    twice = ssp_coll.torch.WeakOptimizer(torch.optim.SGD(trainer.model.parameters()))
    with pytest.raises(UsageError, match="averaged twice"):
        example["WeakTrainer"](
            trainer.model,
            trainer.args,
            train_dataset=trainer.train_dataset,
            eval_dataset=trainer.eval_dataset,
            optimizers=(twice, None),
        ).train()
    twice.close()


@needs("transformers")
def test_the_trainer_example_ends_level_and_resumes(job, tmp_path):
    values(job, run_trainer_example, str(tmp_path))


def run_lightning_example(rank, folder):
    example, comm = runpy.run_path(str(EXAMPLES / "train_lightning.py")), ssp_coll.init()
    with watching(torch.nn.Sequential, comm) as (batches, evaluations):
        example["main"]([folder, "--epochs=1"])
        trainer = example["main"]([folder, "--epochs=2", "--resume"])
    assert (len(batches), trainer.global_step) == (60, 60)
    assert {30, 60} <= set(evaluations)
    assert_different_on_each_rank(batches[0])
    assert trainer.callback_metrics["error"] < 0.1

    def fit(kind=example["Classifier"], **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = type_of_trainer(strategy=example["WeakStrategy"](staleness=2), **quiet, **options)
        torch.manual_seed(rank)
        trainer.fit(kind(), example["points"](640, 0))
        return trainer

    class Saver(example["ModelCheckpoint"]):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path)
            saved = torch.load(path, weights_only=True)["state_dict"]
            torch.testing.assert_close(saved, trainer.model.state_dict(), rtol=0, atol=0)

    class Probe(example["Classifier"]):
        def configure_optimizers(self):
            return torch.optim.SGD(self.net[-1].parameters(), 0.1)

    type_of_trainer, saver = type(trainer), Saver(f"{folder}/steps", every_n_train_steps=4)
    unvalidated = fit(Probe, devices=2, max_steps=7, callbacks=[saver])
    assert saver.best_model_path.endswith("step=4.ckpt")
    for each in trainer, unvalidated:
        assert_level(comm, each.model.state_dict().values())
    with pytest.raises(UsageError, match=r"2 ranks.* 3"):
        fit(devices=3)

    class Manual(example["Classifier"]):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            self.optimizers(use_pl_optimizer=self.global_step < 2).step()
            stepped.append(self.global_step)

    stepped = []
    with pytest.raises(UsageError, match="stepped without the strategy"):
        fit(Manual, devices=2, max_epochs=1, enable_checkpointing=False)
    assert stepped == [1, 2]


@needs("lightning")
def test_the_lightning_example_ends_level_and_resumes(job, tmp_path):
    values(job, run_lightning_example, str(tmp_path))


def meet_without_a_launcher(rank, path):
    if dist.is_initialized():
        dist.destroy_process_group()
    ssp_coll.init().close()
    unlaunched = {name: value for name, value in os.environ.items() if "SSP_RUN" not in name}
    with mock.patch.dict(os.environ, unlaunched, clear=True):
        dist.init_process_group("ssp", f"file://{path}", rank=1 - rank, world_size=2)
    dist.all_reduce(total := torch.tensor(rank + 1))
    return total.item(), ssp_coll.init().rank


def test_ranks_that_were_spawned_meet_through_the_groups_store(job, tmp_path):
    assert job.run(meet_without_a_launcher, tmp_path / "store") == [(3, 1), (3, 0)]
