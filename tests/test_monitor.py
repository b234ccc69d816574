"""`monitor` names what goes wrong in a loop, keeps quiet in a sound one, and changes nothing."""

import copy
import gc
import io
import logging
import random
import weakref

import pytest

import actlab
from actlab.records.runs import Step, ThinnedSteps

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
loops = pytest.importorskip("loops")


def watched(loop, *model, **options):
    torch.manual_seed(0)
    with actlab.monitor(*model, **options) as run:
        loop()
    return run


def is_unchanged(loop):
    """Return the watched run, after checking that the weights and random state end as they do unwatched."""
    torch.manual_seed(0)
    plain, state, models = loop(), torch.get_rng_state(), []
    run = watched(lambda: models.append(loop()))
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, plain.state_dict().values(), models[0].state_dict().values()))
    assert run.healthy and not run.findings and not run.notes, run
    return run


@pytest.mark.parametrize(
    ("loop", "kind", "step", "site"), loops.BROKEN, ids=[each[0].__name__ for each in loops.BROKEN]
)
def test_the_cause_comes_first(loop, kind, step, site):
    run = watched(loop)
    cause = run.findings[0]
    assert (cause.kind, cause.step, cause.site) == (kind, cause.step if step is None else step, site or cause.site)
    assert not run.notes


@pytest.mark.parametrize("loop", loops.SOUND, ids=lambda loop: loop.__name__)
def test_a_sound_run_is_quiet_and_unchanged(loop):
    is_unchanged(loop)


def test_a_compiled_model_is_looked_at_in_a_copy():
    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    def loop():
        torch.compiler.reset()
        model = loops.network(nn.Dropout(0.1))
        loops.fit(torch.compile(model, backend=backend), loops.adam(model), 25)
        return model

    assert any(row["site"] == "1" and row["dead"] is not None for row in is_unchanged(loop).history)
    assert len(graphs) == 2 and graphs[0] == graphs[1]


def test_a_sharded_model(tmp_path):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))

        def loop():
            model = loops.network()
            for part in (model[0], model):
                fully_shard(part, mesh=mesh)
            return loops.fit(model, loops.adam(model), 25)

        assert len(is_unchanged(loop).steps) == 25
    finally:
        torch.distributed.destroy_process_group()


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = loops.network()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return loops.adam(self if is_whole else self.net[:4])

    def loop():
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0, **quiet)
        trainer.fit(model := Classifier(), torch.utils.data.DataLoader([*loops.batches(50)], None))
        return model

    is_whole = True
    assert is_unchanged(loop).step_counts == {"Classifier": 25}
    is_whole = False
    assert [(each.kind, each.site) for each in watched(loop).findings] == [("never_updated", "net.4.weight")]


def test_the_trainer_of_transformers(tmp_path):
    transformers, _ = map(pytest.importorskip, ("transformers", "accelerate"))

    def loop(**options):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
        rows = [{"input_ids": row, "labels": row} for row in (torch.randint(32, (64, 1)) + torch.arange(8)) % 32]
        settings = {"max_steps": 30, "learning_rate": 1e-2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **settings | options)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return model

    assert is_unchanged(loop).step_counts == {"GPT2LMHeadModel": 30}
    assert watched(lambda: loop(learning_rate=0.0)).findings[0].kind == "rate_vanished"


def test_the_tables_hold_the_runs_own_numbers():
    model, losses, norms = loops.network(), [], []

    def loss(output, y):
        losses.append((value := F.cross_entropy(output, y)).item())
        return value

    def clip(step):
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.01)))

    run = watched(lambda: loops.fit(model, loops.adam(model), 23, loss, before=clip))
    assert [(row["step"], row["loss"], row["rate"]) for row in run.steps] == [
        (*each, 3e-3) for each in enumerate(losses)
    ]
    assert [run.steps[at]["grad_norm"] for at in (0, 19)] == pytest.approx([norms[0], norms[19]], rel=1e-5)
    first = next(row for row in run.history if row["site"] == "2.weight")
    assert first["update"] * first["size"] == pytest.approx(3e-3, rel=0.2)  # Adam's first step is its rate


def test_nothing_is_left_behind_and_a_watched_model_can_be_saved():
    def hooks():
        stack = torch.overrides._get_current_function_mode_stack()
        return nn.Module.__call__, torch.autograd.backward, torch.amp.GradScaler.step, stack, len(step_hooks)

    from torch.optim.optimizer import _global_optimizer_pre_hooks as step_hooks

    before, model = hooks(), loops.network()
    with pytest.raises(KeyError), actlab.monitor() as run:
        loops.fit(model, loops.adam(model), 9)
        torch.save(copy.deepcopy(model), io.BytesIO())
        assert actlab.probe(model, torch.randn(8, 16)).healthy
        model(torch.randn(4, 16))
        raise KeyError
    assert hooks() == before and run.step_counts == {"model": 9}


def test_a_model_that_the_script_lets_go_of_is_freed():
    weights = []
    with actlab.monitor() as run:
        for _ in range(3):
            loops.fit(model := loops.network(), loops.adam(model), 5)
            weights.append(weakref.ref(model[0].weight))
            gc.collect()
        assert weights[0]() is None and weights[1]() is None
    del model
    gc.collect()
    assert [each() is None for each in weights] == [True] * 3 and list(run.step_counts.values()) == [5, 5, 5]


def test_a_nan_is_named_just_after_another_model_was_let_go_of():
    def train():
        old = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        old[0](torch.ones(2, 4))  # this call holds only a part of the model
        del old
        model = nn.Linear(4, 1)
        model(torch.full((2, 4), torch.nan)).sum().backward()

    run = watched(train)
    assert not run.notes and [each.kind for each in run.findings] == ["undefined"]


def test_a_dict_from_locals_keeps_its_items():
    def train(rate=3e-3):
        settings = locals()
        loops.fit(model := loops.network(), loops.adam(model), 2)
        assert settings["rate"] == rate

    assert watched(train).step_counts == {"model": 2}


def test_a_new_head_that_no_optimiser_holds_is_a_fault_once_nothing_else_moves():
    def loop():
        loops.fit(model := loops.network(), optimiser := loops.adam(model), 40)
        model.requires_grad_(False)[-1] = nn.Linear(48, 4)
        loops.fit(model, optimiser, 50)

    assert [(each.kind, each.severity) for each in watched(loop).findings][:1] == [("never_updated", "fault")]


def test_a_plateau_is_only_a_warning_while_the_run_may_yet_leave_it():
    def loop():
        optimiser = loops.adam(model := loops.network())
        loops.fit(model, optimiser, data=((x, y[torch.randperm(len(y))]) for x, y in loops.batches(260)))
        assert [(each.kind, each.severity) for each in run.findings] == [("not_learning", "warning")]
        loops.fit(model, optimiser, 200)

    torch.manual_seed(0)
    with actlab.monitor(stop=True) as run:
        loop()
    assert run.healthy and len(run.steps) == 460


def test_only_the_named_model_is_watched():
    model = loops.network()
    run = watched(lambda: (loops.no_step(), loops.fit(model, loops.adam(model), 5)), model)
    assert run.step_counts == {"Sequential": 5} and not run.findings


def test_stop_ends_the_run_before_a_nan_reaches_the_weights(caplog, capsys):
    model, data = loops.network(), [*loops.batches(30)]
    data[12][0][0, 0] = torch.nan
    with caplog.at_level(logging.WARNING, "actlab"):
        run = watched(lambda: loops.fit(model, loops.adam(model), data=data), stop=True)
    assert all(each.isfinite().all() for each in model.parameters()) and run.findings[0].step == len(run.steps) == 12
    assert "undefined at input, from step 12" in caplog.text and capsys.readouterr() == ("", "")


def test_a_finding_is_taken_back_if_the_run_learns_after_all():
    def loop():
        optimiser = torch.optim.Adam((model := loops.network()).parameters(), 1e-8)
        loops.fit(model, optimiser, 50)
        assert [each.kind for each in run.findings] == ["rate_too_low"]
        optimiser.param_groups[0]["lr"] = 1e-2
        loops.fit(model, optimiser, 150)

    with actlab.monitor() as run:
        loop()
    assert run.healthy and not run.findings


def test_log_feeds_tensorboard_and_its_failure_ends_nothing(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        run = watched(
            loops.restarts, log=lambda numbers, step: [writer.add_scalar(*each, step) for each in numbers.items()]
        )
    read = events.EventAccumulator(str(tmp_path)).Reload()
    assert read.Scalars("loss")[-1].value == pytest.approx(run.steps[149]["loss"]) and read.Scalars("dead/1")
    run = watched(loops.restarts, log=lambda numbers, step: 1 / 0)
    assert len(run.steps) == 150 and "ZeroDivisionError" in run.notes[0]


def test_a_saved_run_opens_as_it_was(tmp_path):
    run = watched(loops.relus_die)
    opened = actlab.load(run.save(tmp_path / "run"))
    assert (opened.findings, opened.healthy, opened.steps, opened.history) == (
        run.findings,
        False,
        run.steps,
        run.history,
    )
    assert "dead_units, step" in run.plot().axes[0].texts[0].get_text()
    assert "Dead units" in (tmp_path / "run" / "report.html").read_text()


def test_a_long_run_is_thinned_and_keeps_its_extremes():
    steps, noise = ThinnedSteps(), random.Random(0)
    for step in range(100_000):
        steps.add(Step(step, {777: 50.0, 54_321: -50.0}.get(step, noise.random()), 0.1, None))
    kept = steps.all()
    assert len(kept) < 3000 and {777, 54_321, 99_999} <= {each.step for each in kept}
