"""Which distortions are drawn: across batches, instances and resumed runs."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.testing import assert_close

from fulgurite import Augment, GPUAugmentation

from .recorder import Recorder, all_differ, fit, make_augment, make_images, make_trainer, repeat


def test_no_draw_repeats_under_accumulation_or_in_later_calls():
    callback = GPUAugmentation(make_augment(), stages=("train", "validate", "predict"))
    trainer = make_trainer(callback, max_epochs=2, accumulate_grad_batches=2)
    module, loader = Recorder(), repeat(make_images(), 3)
    trainer.fit(module, loader, loader)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, loader, loader)
    trainer.predict(module, loader)
    trainer.predict(module, loader)
    seen = [batch for batches in module.seen.values() for batch in batches]
    assert len(seen) == 24
    assert all_differ(seen)


def test_the_seed_is_the_augments_or_else_the_global_one():
    def draw(global_seed, seed):
        callback = GPUAugmentation(make_augment(seed=seed))
        torch.manual_seed(global_seed)
        return fit(callback, make_images(), 1)[0]

    assert torch.equal(draw(1, None), draw(1, None))
    assert torch.equal(draw(1, 0), draw(2, 0))
    assert all_differ([draw(1, None), draw(2**64 - 1, None), draw(1, 0), draw(1, 5)])


def test_the_global_generator_is_left_alone():
    def state_after(*callbacks):
        torch.manual_seed(3)
        loader = repeat(make_images())
        make_trainer(*callbacks).fit(Recorder(), loader, loader)
        return torch.get_rng_state()

    assert torch.equal(state_after(GPUAugmentation(make_augment(elastic_amplitude=2))), state_after())


@pytest.mark.parametrize("settings", [{}, {"size": (7, 16), "erase": 0.5, "elastic_amplitude": 2}])
def test_images_alone_are_one_call_with_the_same_draws(device, monkeypatch, settings):
    batch, options = (make_images(), torch.ones(3, 2)), {"accelerator": device.type}
    augment = make_augment(seed=1, flip=0.5, color_gain=0.1, mean=0.5, **settings)
    followed = fit(GPUAugmentation(augment, points=1), batch, 3, **options)
    monkeypatch.delattr(Augment, "sample")
    alone = fit(GPUAugmentation(augment), batch, 3, **options)
    assert_close([x for x, _ in alone], [x for x, _ in followed], rtol=0, atol=0)


def test_a_subclass_draws_with_its_own_sample():
    class Mirror(Augment):
        def sample(self, images, *, generator=None):
            params = super().sample(images, generator=generator)
            params.flip.fill_(True)
            return params

    assert_close(fit(GPUAugmentation(Mirror()), make_images(), 1), [make_images().flip(-1) / 255])


def test_two_instances_draw_differently_and_both_unwrap():
    augment, module = make_augment(seed=1), Recorder()
    trainer = make_trainer(GPUAugmentation(augment, key=0), GPUAugmentation(augment, key=1))
    trainer.fit(module, repeat((make_images(), make_images())))
    assert all_differ([view for batch in module.seen["train"] for view in batch])
    assert "batch_to_device" not in vars(trainer.strategy)


def test_instances_on_one_key_apply_in_order_and_once_each():
    first, second, module = GPUAugmentation(Augment(mean=1)), GPUAugmentation(Augment(std=2)), Recorder()
    make_trainer(first, first, second).fit(module, repeat(make_images(), 1))
    assert_close(module.seen["train"], [(make_images() / 255 - 1) / 2])


def run(global_seed, *callbacks, module=None, resume=None):
    torch.manual_seed(global_seed)
    module, loader = module or Recorder(), repeat(make_images(), 4)
    callback = GPUAugmentation(make_augment(), stages=("train", "validate"))
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "num_sanity_val_steps": 1}
    saving = any(isinstance(other, ModelCheckpoint | OnExceptionCheckpoint) for other in callbacks)
    trainer = make_trainer(callback, *callbacks, enable_checkpointing=saving, **settings)
    trainer.fit(module, loader, loader, ckpt_path=resume, weights_only=True)
    return module.seen


@pytest.mark.parametrize(
    ("when", "step"),
    [
        ({"every_n_train_steps": 1}, 1),
        ({"every_n_train_steps": 1}, 2),
        ({"every_n_train_steps": 1}, 3),
        ({}, 2),
    ],
)
def test_a_resumed_run_draws_what_the_unbroken_one_did(tmp_path, when, step):
    unbroken = run(1, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when))
    resumed = run(2, resume=tmp_path / f"step={step}.ckpt")
    assert_close(resumed["train"], unbroken["train"][2 * step :], rtol=0, atol=0)
    assert_close(resumed["validate"][-4:], unbroken["validate"][-4:], rtol=0, atol=0)


def test_a_batch_cut_short_by_an_exception_is_drawn_again(tmp_path):
    class Crashing(Recorder):
        def training_step(self, batch):
            if len(self.seen["train"]) == 2:
                raise KeyError("crash")
            return super().training_step(batch)

    with pytest.raises(KeyError, match="crash"):
        run(1, OnExceptionCheckpoint(tmp_path, "crash"), module=Crashing())
    assert_close(run(2, resume=tmp_path / "crash.ckpt")["train"], run(1)["train"][2:], rtol=0, atol=0)


def test_refuses_a_state_from_a_later_release():
    with pytest.raises(ValueError, match="Upgrade"):
        GPUAugmentation(Augment()).load_state_dict({"version": 2})
