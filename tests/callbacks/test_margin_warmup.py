import lightning.pytorch as pl
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fulgurite import AdaFaceLoss, MarginSoftmaxLoss, MarginWarmup


class Model(pl.LightningModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.heads = torch.nn.ModuleList([MarginSoftmaxLoss.arcface(5, 3), AdaFaceLoss(5, 3)])
        self.fail_at, self.trained, self.validated = fail_at, [], []

    @property
    def strength(self):
        (strength,) = {head.strength for head in self.heads}
        return strength

    def training_step(self, batch):
        if len(self.trained) == self.fail_at:
            raise RuntimeError("stop")
        self.trained.append(self.strength)
        return sum(head(*batch) for head in self.heads)

    def validation_step(self, batch):
        self.validated.append(self.strength)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def batches(count):
    return DataLoader([(torch.randn(3), index % 5) for index in range(2 * count)], batch_size=2)


def make_trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks)
    return pl.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saving, **quiet | options
    )


@pytest.mark.parametrize(
    ("length", "accumulate", "expected"),
    [
        ({"steps": 4}, 1, [0, 0.25, 0.5, 0.75, 1, 1]),
        ({"steps": 4}, 2, [0, 0, 0.25, 0.5, 0.5, 0.75]),
        ({"epochs": 2}, 2, [0, 0, 0.25, 0.5, 0.5, 0.75]),
        ({"epochs": 0.5}, 1, [0, 2 / 3, 1, 1, 1, 1]),
    ],
)
def test_ramps_by_optimizer_step_and_validates_and_ends_at_1(length, accumulate, expected):
    model = Model()
    trainer = make_trainer(
        MarginWarmup(**length), max_epochs=2, accumulate_grad_batches=accumulate, val_check_interval=2
    )
    trainer.fit(model, batches(3), batches(1))
    assert model.trained == pytest.approx(expected)
    assert model.validated == [1, 1, 1] and model.strength == 1


@pytest.mark.parametrize("length", [{"steps": 8}, {"epochs": 4}])
@pytest.mark.parametrize(("when", "step"), [({"every_n_train_steps": 1}, 3), ({}, 2)])
def test_resumes_where_it_stopped(length, when, step):
    options = {"max_epochs": 3, "accumulate_grad_batches": 2}
    saver = pl.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, **when)
    unbroken, resumed = Model(), Model()
    make_trainer(MarginWarmup(**length), saver, **options).fit(unbroken, batches(4))
    make_trainer(MarginWarmup(**length), **options).fit(
        resumed, batches(4), ckpt_path=f"saved/step={step}.ckpt"
    )
    assert resumed.trained[0] == step / 8
    assert resumed.trained == unbroken.trained[2 * step :]


def test_an_exception_leaves_the_whole_margin():
    model = Model(fail_at=2)
    with pytest.raises(RuntimeError, match="stop"):
        make_trainer(MarginWarmup(steps=9), max_epochs=1).fit(model, batches(3))
    assert model.strength == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, False])
def test_a_compiled_head_follows_the_strength_in_a_few_graphs(device, dynamic):
    torch.compiler.reset()
    head = MarginSoftmaxLoss(9, 5, m1=1.2, m2=0.3, m3=0.1).to(device)
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    compiled = torch.compile(head, backend=counter, fullgraph=True, dynamic=dynamic)
    inputs = torch.randn(4, 5).to(device), torch.arange(4, device=device)
    for step in range(11):
        head.strength = strength = step / 10
        fixed = MarginSoftmaxLoss(9, 5, m1=1 + 0.2 * strength, m2=0.3 * strength, m3=0.1 * strength).to(
            device
        )
        fixed.centers = head.centers
        ours, theirs = (
            [loss := call(*inputs), *torch.autograd.grad(loss, head.centers)] for call in (compiled, fixed)
        )
        assert_close(ours, theirs, atol=1e-2, rtol=1e-4)
    assert counter.frame_count <= 3


def test_refuses_a_module_without_a_head():
    model = Model()
    model.heads = torch.nn.Linear(3, 5)
    with pytest.raises(ValueError, match="found no MarginSoftmaxLoss in Model"):
        make_trainer(MarginWarmup(steps=3), max_epochs=1).fit(model, batches(1))


def test_epochs_need_data_with_a_length():
    with pytest.raises(ValueError, match="Give it steps instead"):
        make_trainer(MarginWarmup(epochs=1), max_epochs=1).fit(Model(), (batch for batch in batches(2)))


@pytest.mark.parametrize(
    ("length", "words"),
    [
        ({}, "one of steps and epochs"),
        ({"steps": 3, "epochs": 1}, "one of steps and epochs"),
        ({"steps": 0.5}, "steps must be a positive integer"),
        ({"epochs": 0}, "epochs must be above 0"),
    ],
)
def test_bad_settings_are_named(length, words):
    with pytest.raises(ValueError, match=words):
        MarginWarmup(**length)
