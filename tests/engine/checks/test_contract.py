"""`--check` and a plain run name a task's faults, their cures work, and sound tasks pass."""

import importlib
from types import SimpleNamespace

import pytest

import tasks
from config import Config
from engine.checks.preflight import check_task
from engine.checks.probe import build_probe
from engine.checks.watch import Watch
from support.projects import TINY, assert_same_run, logged, saved_steps
from support.texts import TINY_GPT
from tasks.settings import TaskSettings
from utils.errors import UsageError


def loss(body, terms="{}"):
    return f"""
    def loss(self, model, batch, step):
        x, y = batch
        return {body}, {terms}
    """


def evaluate(value):
    return f"""
    def evaluate(self, model, batch):
        x, y = batch
        logits = model(x)
        return {{"loss": F.cross_entropy(logits, y, reduction="sum"), "mine": {value}}}

    def summarize(self, totals):
        return {{"loss": totals["loss"] / totals["count"]}}
    """


def joint(encode="model(batch[0])", body="-(z @ z.T).log_softmax(1).diagonal().sum()"):
    return f"""
    def encode(self, model, batch):
        return {{"z": {encode}}}

    def joint_loss(self, encoded, step):
        z = encoded["z"]
        return {body}, {{}}
    """


def noisy_data(noise, start="None"):
    return f"""
    def build_dataset(self, split):
        class Noisy(Dataset):
            def __init__(self): self.rng = {start}
            def __len__(self): return 37
            def __getitem__(self, index):
                x, y = points(split)
                return x[index] + {noise}, y[index]
        return Noisy()
    """


def with_state(start, change, use="self.scale"):
    return f"""
    def setup(self, device):
        {start}

    def after_update(self, model, step):
        {change}
    """ + loss(f"F.cross_entropy(model(x) * {use}, y, reduction='sum')")


SUM = "F.cross_entropy(model(x), y, reduction='sum')"
NOISY = "model(x + torch.randn_like(x))"
CONTRASTIVE = "-(model(x) @ {}.T).log_softmax(1).diagonal().sum()"
MEAN = loss("F.cross_entropy(model(x), y)")
MEAN_METRIC = evaluate("(logits.argmax(1) != y).float().mean()")
RANKS = "(logits @ x[:, :3].T).argsort(1).argsort(1).diagonal()"
OWN_NOISE = noisy_data("self.rng.random()", "np.random.default_rng(0)")
COUNTER = with_state("self.scale = 1.0", "self.scale *= 0.9")
SAVE_SCALE = """
    def state_dict(self): return {"scale": self.scale}
    def load_state_dict(self, state): self.scale = state["scale"]
"""
TEACHER = with_state(
    "self.teacher = nn.Linear(8, 3).requires_grad_(False)",
    "self.teacher.weight.lerp_(model[0].weight[:3].detach(), 0.1)",
    "self.teacher(x)",
)
OWN_GENERATOR = """
    def setup(self, device):
        self.rng = torch.Generator().manual_seed(0)
    """ + loss(SUM.replace("(x)", "(x + torch.randn(x.shape, generator=self.rng))"))
CENTRE = """
    def build_model(self):
        class Centred(nn.Linear):
            def forward(self, x):
                if self.training:
                    self.centre.lerp_(x.mean(0), 0.1)
                return super().forward(x - self.centre)
        model = Centred(8, 3)
        model.register_buffer("centre", torch.zeros(8))
        return model
"""

# Rows of 1 to 8 tokens, of which the rest is padding.
TOKENS = """
    def tokens(self, model, batch):
        x, y = batch
        mask = torch.arange(8) <= (x[:, 7:].abs() * 50).long() % 8
        return (model(x)[:, :1] - x).square()[mask], mask
"""
COUNT_TOKENS = """
    def count(self, batch): return ((batch[0][:, 7].abs() * 50).long() % 8 + 1).sum()
"""
TOKEN_MEAN = TOKENS + loss("Mean(self.tokens(model, batch)[0].mean())")
BALANCE = "(F.one_hot(model(x).argmax(1), 3).float().mean(0) * model(x).softmax(1).mean(0)).sum()"
IS_A_MEAN = "Mine.loss() is a mean"


def scheduler(code):
    return f"""
    def build_scheduler(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.{code}
    """


# A new run stops for these before its first step, as `--check` does.
STOPS = {
    "mean": (MEAN, IS_A_MEAN, "Mean(value)", "--skip_checks sums"),
    "noisy mean": (loss(f"F.cross_entropy({NOISY}, y)"), IS_A_MEAN),
    "a mean behind zeros": (
        loss("model(x).square().mean()")
        + "\n    def build_model(self): return nn.Sequential(nn.Linear(8, 3, bias=False)).apply("
        "lambda m: [p.data.zero_() for p in m.parameters()])",
        IS_A_MEAN,
    ),
    "a mean as a term": (loss(f"{SUM} + 0.1 * model(x).square().mean()"), IS_A_MEAN),
    "penalty": (loss(f"{SUM} + next(model.parameters()).square().sum()"), "once for each batch"),
    "logged mean": (loss(SUM, "{'size': x.abs().mean()}"), "'size' of Mine.loss() is a mean"),
    "a sum as a Mean": (loss(f"Mean({SUM})"), "take Mean() off"),
    "a Mean of tokens": (TOKEN_MEAN, "other than count()", "count(batch)"),
    "a Mean by class": (
        loss("Mean(F.cross_entropy(model(x), y, torch.tensor([1.0, 3, 9])))"),
        "other than count()",
    ),
    "padding": (loss(f"{SUM} * x[:, 0].abs().max()"), "Mask the padding"),
    "count": ("def count(self, batch): return 1", "Mine.count() does not add up"),
    "contrastive": (loss(CONTRASTIVE.format("model(-x)")), "Mine.loss() grows", "JointTask"),
    "noisy contrastive": (loss(CONTRASTIVE.format(NOISY)), "Mine.loss() grows", "JointTask"),
    "joint mean": (
        joint(body="F.cross_entropy(z @ z.T, torch.arange(len(z)))"),
        "Mine.joint_loss() is a mean",
    ),
    "joint term": (joint().replace("{}", "{'size': z.abs().mean()}"), "'size' of Mine.joint_loss"),
    "coupled encode": (joint("model(batch[0]).softmax(0)"), "Mine.encode() couples"),
    "mean metric": (MEAN_METRIC, "'mine' of Mine.evaluate() is a mean", "Mean(value)"),
    "maximum": (evaluate("logits.max()"), "'mine' of Mine.evaluate()", "Rows(tensor)"),
    "ranks": (evaluate(RANKS), "'mine' of Mine.evaluate() does not add up", "Rows(tensor)"),
    "ranks as rows": (evaluate(f"Rows({RANKS})"), "Rows 'mine' of Mine.evaluate() depend on"),
    "generator in data": (OWN_NOISE, "Noisy.__getitem__()", "train_set.rng", "global generators"),
    "generator in loss": (OWN_GENERATOR, "Mine.loss() draws from a generator of its own, self.rng"),
    "saved, but changed in loss": (
        with_state("self.scale = torch.ones(())", "pass", "self.scale.mul_(0.9).item()")
        + SAVE_SCALE,
        "Mine.loss() changes self.scale",
    ),
}
STOPS_IN_THE_LOOP = {
    "counter": (COUNTER, "Mine changes self.scale", "state_dict()", "--skip_checks state"),
    "counter for later": (
        with_state("self.seen = 0", "self.seen += 1", "(1 + (self.seen > 1000))"),
        "Mine changes self.seen",
    ),
    "derived from the step": (
        with_state("self.scale = 1.0", "self.scale = 0.9**step"),
        "Mine changes self.scale",
    ),
    "beside a saved one": (
        with_state("self.scale = self.seen = 1", "self.scale *= 0.9; self.seen += 1") + SAVE_SCALE,
        "Mine changes self.seen in",
    ),
    "in the model": (
        with_state("pass", "model.seen = getattr(model, 'seen', 0) + 1", "1"),
        "Mine changes model.seen",
    ),
    "a mean that warms up": (loss(f"{SUM} + step * model(x).abs().mean()"), IS_A_MEAN),
    "teacher": (TEACHER, "Mine changes self.teacher", "extra_state()"),
    "epochs: step": (scheduler("StepLR(optimizer, 3, 0.1)"), "StepLR", "total_steps"),
    "epochs: milestones": (scheduler("MultiStepLR(optimizer, [3, 6])"), "last change after step 6"),
    "epochs: cosine": (scheduler("CosineAnnealingLR(optimizer, 10)"), "T_max of 10"),
}
# These take more samples, or a second task.
ONLY_FOR_THE_CHECK = {
    "unseeded data": (noisy_data("np.random.default_rng().random()"), "Noisy.__getitem__()"),
    "generator in the split": (
        "def build_dataset(self, split, rng=random.Random(0)):"
        " return TensorDataset(*points(split, rng.randrange(50, 500)))",
        "Mine.build_dataset() builds something else",
    ),
    "unseeded order": (
        "def epoch_indices(self, data, generator): return np.random.default_rng().permutation(99)",
        "Mine.epoch_indices()",
    ),
    "counter in loss": (
        with_state("self.calls = [0]", "pass", "(self.calls.append(0) or 1)"),
        "Mine.loss() changes self.calls with every call",
    ),
    "mean of rare labels": (
        loss("(model(x)[:, 0] ** 2 * (x[:, 7] > 1.5)).sum() / (x[:, 7] > 1.5).sum().clamp(min=1)"),
        IS_A_MEAN,
    ),
    "mean of rare hits": (evaluate("(x[:, 7] > 1.5).float().mean()"), "'mine' of Mine.evaluate()"),
    "buffer": (CENTRE, "changes the buffer centre", "joint_loss()"),
}
ONLY_FOR_THE_TRIAL = {
    "hidden counter": (COUNTER.replace("scale", "_scale"), "again after a resume"),
    "in the optimizer": (
        """
        def build_optimizer(self, model, settings):
            class Slowing(torch.optim.SGD):
                steps = 0
                def step(self):
                    self.steps += 1
                    for p in self.param_groups[0]["params"]: p.data -= p.grad / self.steps
            return Slowing(model.parameters())
        """,
        "build_optimizer()",
    ),
}

SOUND = {
    "noise": loss(f"F.cross_entropy({NOISY}, y, reduction='sum')"),
    "a Mean of counted tokens": TOKEN_MEAN + COUNT_TOKENS,
    "a balancing loss": loss(
        f"Mean(F.cross_entropy(model(x), y) + 0.01 * {BALANCE})", f"{{'b': Mean({BALANCE})}}"
    ),
    "mixup": loss("F.cross_entropy(model(x.lerp(x.flip(0), random.random())), y, reduction='sum')"),
    "a mean for each sample": loss("sum(F.mse_loss(model(row), row[:3]) for row in x)"),
    "penalty times n": loss(f"{SUM} + len(x) * next(model.parameters()).square().sum()"),
    "rows": evaluate("Rows(logits)"),
    "a sum as wide as the batch": evaluate("x[:, :4].sum(0)"),
    "a generator for each sample": noisy_data("np.random.default_rng(index).random()"),
    "a tie that tips": evaluate("(torch.arange(len(x) * 500) > len(x) // 4 * 2 - 1).sum()"),
    "a tie that tips in rows": evaluate("Rows(torch.arange(500).expand(len(x), -1) > len(x))"),
}
SOUND_IN_THE_LOOP = {
    "batch norm": "def build_model(self): return nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))",
    "features from a hook": """
    def build_model(self):
        model = super().build_model()
        model[0].register_forward_hook(lambda *call: setattr(self, "_features", call[2]))
        return model
    """
    + loss(f"{SUM} + self._features.square().sum()"),
    "a schedule that ends at zero": scheduler("PolynomialLR(optimizer, total_steps, power=3)"),
    "a joint Mean": joint(body="Mean(F.cross_entropy(z @ z.T, torch.arange(len(z))))"),
    "saved counter": COUNTER + SAVE_SCALE,
    "saved teacher": TEACHER + "\n    def extra_state(self): return {'teacher': self.teacher}",
    "scratch": with_state("self._seen = 0", "self._seen += 1", "1"),
    "joint": joint(),
    "global generator": noisy_data("np.random.rand()"),
    "an attack": loss(
        "F.cross_entropy(model(x + torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0]), y, "
        "reduction='sum')"
    ),
    "odd attributes": with_state(
        "self.odd = [torch.eye(2).to_sparse(), torch.nested.nested_tensor([torch.ones(2)], "
        "layout=torch.jagged), random.SystemRandom(), np.array([{}]), self]",
        "pass",
        "1",
    ),
    "a metric that needs all classes": """
    def evaluate(self, model, batch): return {"y": Rows(batch[1])}
    def summarize(self, totals): return {"loss": totals["y"].unique()[2]}
    """,
    "a loss for each rare event": """
    def evaluate(self, model, batch): return {"events": (batch[0][:, 7] > 1.5).sum()}
    def summarize(self, totals): return {"loss": 1 / totals["events"]}
    """,
    "16 bits": loss("F.cross_entropy(model(x.bfloat16()), y, reduction='sum')")
    + """
    def build_model(self): return super().build_model().bfloat16()
    def evaluate(self, model, batch): return {"loss": self.loss(model, batch, 0)[0]}
    """,
}


@pytest.fixture
def config_of(own_task, monkeypatch):
    """Settings for a task with these methods, which this process can import."""

    def config_of(methods):
        task = own_task(methods)
        monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(task.project / "tasks")])
        importlib.invalidate_caches()
        return Config(task=TaskSettings(name=task.name), device="cpu")

    return config_of


def watch_the_start(cfg):
    probe = build_probe(cfg.task)
    state = {"task": probe.task, "model": probe.model, "scheduler": None}
    data = SimpleNamespace(train_set=probe.datasets.pop("train"), val_sets=probe.datasets)
    Watch(cfg, state, data, is_new=True).before_first_step(100)


@pytest.mark.parametrize("fault", STOPS)
def test_a_fault_is_found_before_the_first_step(config_of, fault):
    methods, *words = STOPS[fault]
    with pytest.raises(UsageError) as error:
        watch_the_start(config_of(methods))
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize("fault", ONLY_FOR_THE_CHECK)
def test_the_check_finds_more(config_of, fault):
    methods, *words = ONLY_FOR_THE_CHECK[fault]
    listed = "".join(check_task(config_of(methods)))
    assert all(word in listed for word in words), listed


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_task_passes_both(config_of, caplog, recwarn, name):
    watch_the_start(cfg := config_of(SOUND[name]))
    assert not list(check_task(cfg))
    assert "WARNING" not in caplog.text and not recwarn.list


@pytest.mark.cross_product
@pytest.mark.parametrize("fault", ["mean", "generator in data", *STOPS_IN_THE_LOOP])
def test_a_new_run_stops_and_names_the_cure(own_task, run, fault):
    methods, *words = (STOPS | STOPS_IN_THE_LOOP)[fault]
    own_task(methods).train(run, "--steps", 100).expect_mistake(*words)
    assert not saved_steps(run)


@pytest.mark.cross_product
@pytest.mark.parametrize("fault", [*ONLY_FOR_THE_TRIAL, "mean", "teacher", "epochs: step"])
def test_the_check_names_the_method_and_the_cure(own_task, run, fault):
    methods, *words = (STOPS | STOPS_IN_THE_LOOP | ONLY_FOR_THE_TRIAL)[fault]
    result = own_task(methods).train(run, "--check", "--steps", 100)
    result.expect_mistake()
    listed = result.output.partition("error:")[2]
    assert all(word in listed for word in words), listed


@pytest.mark.cross_product
@pytest.mark.parametrize("name", SOUND_IN_THE_LOOP)
def test_a_sound_task_raises_no_alarm(own_task, run, name):
    task = own_task(SOUND_IN_THE_LOOP[name])
    task.train(run, "--check").expect_clean()
    task.train(run, "--steps", 3).expect_clean()


def test_the_named_flag_overrides_a_check_and_a_resume_keeps_it(own_task, run):
    task = own_task(COUNTER.replace("reduction='sum'", "reduction='mean'"))
    task.train(run, "--skip_checks", "sums").expect_mistake("--skip_checks sums,state")
    task.train(run, "--skip_checks", "sums,state", "--stop_at", 3).expect_clean()
    task.train(run).expect_clean()


@pytest.mark.parametrize(
    ("methods", "name"),
    [
        (COUNTER.replace("0.9", "0.9 + torch.distributed.get_rank()") + SAVE_SCALE, "['scale']"),
        (CENTRE, "model.centre"),
    ],
    ids=["state", "buffer"],
)
def test_what_differs_between_processes_stops_the_run(own_task, run, methods, name):
    own_task(methods).train(run, ranks=2).expect_mistake(f"{name} differs from process to process")


@pytest.mark.parametrize("name", ["saved counter", "saved teacher", "global generator"])
def test_the_cure_gives_an_exact_resume(own_task, tmp_path, name):
    task = own_task(SOUND_IN_THE_LOOP[name])
    task.train(tmp_path / "unbroken").expect_clean()
    task.stop_and_resume(tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_the_watch_leaves_no_trace_in_a_task_that_gathers_its_results(own_task, run):
    gathering = """
    def setup(self, device):
        self.sizes = []

    def evaluate(self, model, batch):
        self.sizes.append(len(batch[0]))
        return super().evaluate(model, batch)

    def summarize(self, totals):
        seen, self.sizes = sum(self.sizes), []
        return {**super().summarize(totals), "seen": seen}
    """
    own_task(gathering).train(run).expect()
    assert [row["val/seen"] for row in logged(run) if "val/seen" in row] == [37, 37, 37]


def test_a_fault_in_summarize_is_still_one_on_the_whole_split(own_task, run):
    result = own_task("def summarize(self, totals): return totals['lost']").train(run, "--check")
    assert "KeyError: 'lost'" in result.expect(2).output.partition("problem(s)")[2]


def test_mixup_passes_and_batch_norm_is_named(train, run):
    output = train(run, *TINY, "--check", "--task.mixup", 0.4, "--task.cutmix", 1).expect().output
    assert "BatchNorm couples the samples" in output


def test_frozen_batch_norm_is_not_named(config_of, caplog):
    caplog.set_level("INFO")
    cfg = config_of(SOUND_IN_THE_LOOP["batch norm"])
    cfg.batch_norm = "frozen"
    assert not list(check_task(cfg)) and "BatchNorm" not in caplog.text


@pytest.mark.slow
def test_the_shipped_tasks_pass_with_all_that_is_random(train, train_text, hf_model, run):
    noise = ["--task.randaugment", "rand-m5-n1", "--task.erasing", 0.3, "--task.balanced_sampling"]
    train(run, *TINY, "--check", *noise, "--ema_decay", 0.9, "--dropout", 0.2).expect_clean()
    transformer = ["--task.model", "test_vit", "--task.model_args", "{drop_path_rate: 0.3}"]
    train(run, "--check", *transformer, "--task.image_size", 32).expect_clean()
    with_dropout = ["--task.model_args", "{layers: 1, width: 16, heads: 2, dropout: 0.2}"]
    train_text(run, *TINY_GPT, "--check", *with_dropout, "--parallel", "fsdp").expect_clean()
    train_text(run, "--check", "--task.model", hf_model, "--task.context_length", 16).expect_clean()
