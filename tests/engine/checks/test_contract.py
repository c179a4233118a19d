"""`--check` and a plain run name a task's faults, their cures work, and sound tasks pass."""

import pytest

from support.projects import TINY, assert_same_run, logged
from support.texts import TINY_GPT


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

FAULTS = {
    "mean": (MEAN, "Mine.loss() returns a mean", "reduction='sum'"),
    "mean by hand": (loss(f"{SUM} / len(x)"), "Mine.loss() returns a mean"),
    "noisy mean": (loss(f"F.cross_entropy({NOISY}, y)"), "Mine.loss() returns a mean"),
    "noisy mean by hand": (loss(f"{NOISY}.square().sum() / len(x)"), "Mine.loss() returns a mean"),
    "a mean as a term": (loss(f"{SUM} + 0.1 * model(x).square().mean()"), "Mine.loss() is no sum"),
    "penalty": (loss(f"{SUM} + next(model.parameters()).square().sum()"), "once for each batch"),
    "logged mean": (loss(SUM, "{'size': x.abs().mean()}"), "the term 'size' of Mine.loss()"),
    "count": ("def count(self, batch): return 1", "Mine.count() does not add up"),
    "contrastive": (loss(CONTRASTIVE.format("model(-x)")), "Mine.loss() couples", "JointTask"),
    "noisy contrastive": (loss(CONTRASTIVE.format(NOISY)), "Mine.loss() couples", "JointTask"),
    "weighted mean times n": (
        loss("len(x) * F.cross_entropy(model(x), y, torch.tensor([1.0, 3, 9]))"),
        "Mine.loss() couples",
    ),
    "mean metric": (MEAN_METRIC, "'mine' of Mine.evaluate() does not add up", "sums"),
    "maximum": (evaluate("logits.max()"), "'mine' of Mine.evaluate() does not add up"),
    "ranks": (evaluate(RANKS), "'mine' of Mine.evaluate() does not add up", "Rows(tensor)"),
    "ranks as rows": (evaluate(f"Rows({RANKS})"), "Rows 'mine' of Mine.evaluate() depend on"),
    "generator in data": (OWN_NOISE, "Noisy.__getitem__()", "train_set.rng", "global generators"),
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
    "generator in loss": (OWN_GENERATOR, "Mine.loss() draws from a generator of its own, self.rng"),
    "counter": (COUNTER, "Mine changes self.scale", "after_update()", "state_dict()"),
    "hidden counter": (COUNTER.replace("scale", "_scale"), "Mine changes self._scale"),
    "counter for later": (
        with_state("self.seen = 0", "self.seen += 1", "(1 + (self.seen > 1000))"),
        "Mine changes self.seen",
    ),
    "derived from the step": (
        with_state("self.scale = 1.0", "self.scale = 0.9**step"),
        "Mine changes self.scale",
    ),
    "teacher": (TEACHER, "Mine changes self.teacher", "extra_state()"),
    "in the model": (
        with_state("pass", "model.seen = getattr(model, 'seen', 0) + 1", "1"),
        "Mine changes model.seen",
    ),
    "saved, but changed in loss": (
        with_state("self.scale = torch.ones(())", "pass", "self.scale.mul_(0.9).item()")
        + SAVE_SCALE,
        "Mine.loss() changes self.scale",
    ),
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
    "mean of rare labels": (
        loss("(model(x)[:, 0] ** 2 * (x[:, 7] > 1.5)).sum() / (x[:, 7] > 1.5).sum().clamp(min=1)"),
        "Mine.loss() returns a mean",
    ),
    "mean of rare hits": (evaluate("(x[:, 7] > 1.5).float().mean()"), "'mine' of Mine.evaluate()"),
    "a small mean in noise": (
        loss(f"{NOISY}.square().sum() + 0.01 * model(x).abs().mean()"),
        "Mine.loss() returns a mean, or has one as a term",
    ),
    "a small mean in a noisy metric": (
        evaluate(f"{NOISY}.square().sum() + logits.abs().mean() / 100"),
        "'mine' of Mine.evaluate() has a mean in it",
    ),
    "buffer": (CENTRE, "changes the buffer centre", "joint_loss()"),
    "joint mean": (
        joint(body="-(z @ z.T).log_softmax(1).diagonal().sum() / len(z)"),
        "Mine.joint_loss() returns a mean",
    ),
    "coupled encode": (joint("model(batch[0]).softmax(0)"), "Mine.encode() couples"),
}

SOUND = {
    "noise": loss(f"F.cross_entropy({NOISY}, y, reduction='sum')"),
    "heavy noise": loss("(model(x) * torch.randn(len(x), 1).exp()).square().sum()"),
    "one draw a batch": loss(f"{SUM} * (1 + 9 * (random.random() < 0.2))"),
    "mean times n": loss("len(x) * F.cross_entropy(model(x), y)"),
    "a mean for each sample": loss("sum(F.mse_loss(model(row), row[:3]) for row in x)"),
    "penalty times n": loss(f"{SUM} + len(x) * next(model.parameters()).square().sum()"),
    "rows": evaluate("Rows(logits)"),
    "a sum as wide as the batch": evaluate("x[:, :4].sum(0)"),
    "global generator": noisy_data("np.random.rand()"),
    "a generator for each sample": noisy_data("np.random.default_rng(index).random()"),
    "saved counter": COUNTER + SAVE_SCALE,
    "saved teacher": TEACHER + "\n    def extra_state(self): return {'teacher': self.teacher}",
    "scratch": with_state("self._seen = 0", "self._seen += 1", "1"),
    "joint": joint(),
    "a tie that tips": evaluate("(torch.arange(len(x) * 500) > len(x) // 4 * 2 - 1).sum()"),
    "a tie that tips in rows": evaluate("Rows(torch.arange(500).expand(len(x), -1) > len(x))"),
    "odd attributes": with_state(
        "self.odd = [torch.eye(2).to_sparse(), torch.nested.nested_tensor([torch.ones(2)], "
        "layout=torch.jagged), random.SystemRandom(), np.array([{}]), self]",
        "pass",
        "1",
    ),
    "a noisy mean times n": loss(f"0.1 * len(x) * F.cross_entropy({NOISY}, y) / 3"),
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


@pytest.mark.cross_product
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_names_the_method_and_the_cure(own_task, run, fault):
    methods, *words = FAULTS[fault]
    result = own_task(methods).train(run, "--check")
    result.expect_mistake()
    listed = result.output.partition("error:")[2]
    assert all(word in listed for word in words), listed


@pytest.mark.cross_product
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_task_raises_no_alarm(own_task, run, name):
    task = own_task(SOUND[name])
    task.train(run, "--check").expect_clean()
    task.train(run, "--steps", 3).expect_clean()


@pytest.mark.parametrize(
    ("methods", "warning"),
    [
        (MEAN, "Mine.loss() returns a mean"),
        (joint(body="F.cross_entropy(z @ z.T, torch.arange(len(z)))"), "joint_loss() returns a"),
        (MEAN_METRIC, "'mine' of Mine.evaluate() does not add up"),
        (evaluate(f"Rows({RANKS})"), "depend on the other samples"),
        (OWN_NOISE, "generator of its own, train_set.rng"),
        (OWN_GENERATOR, "generator of its own, self.rng"),
        (TEACHER, "Mine changes self.teacher in training, but no checkpoint holds that"),
        (
            COUNTER.replace("0.9", "0.9 + torch.distributed.get_rank()") + SAVE_SCALE,
            "differs from process to process",
        ),
        (CENTRE, "model.centre differs from process to process"),
    ],
    ids=["mean", "joint", "metric", "rows", "data", "generator", "teacher", "ranks", "buffer"],
)
def test_a_plain_run_warns_once(own_task, run, methods, warning):
    output = own_task(methods).train(run, ranks=2).expect().output
    assert output.count(warning) == 1, output


def test_ranks_that_would_be_added_across_batches_are_named(own_task, run):
    task = own_task(evaluate(RANKS))
    task.train(run / "uneven").expect_mistake("do not add up across batches", "Rows(tensor)")
    assert "Rows(tensor)" in task.train(run / "even", "--overfit", 8).expect().output


@pytest.mark.parametrize("name", ["saved counter", "saved teacher", "global generator"])
def test_the_cure_gives_an_exact_resume(own_task, tmp_path, name):
    task = own_task(SOUND[name])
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


def test_a_joint_term_that_may_be_a_mean_is_named(own_task, run):
    terms = "{'size': z.abs().mean(), 'hits': ((z @ z.T).argmax(1) == torch.arange(len(z))).sum()}"
    output = own_task(joint().replace("{}", terms)).train(run, "--check").expect().output
    assert "The term 'size' of Mine.joint_loss()" in output and "'hits'" not in output


def test_a_fault_in_summarize_is_still_one_on_the_whole_split(own_task, run):
    result = own_task("def summarize(self, totals): return totals['lost']").train(run, "--check")
    assert "KeyError: 'lost'" in result.expect(2).output.partition("problem(s)")[2]


def test_mixup_and_batch_norm_are_named_but_pass(train, run):
    output = train(run, *TINY, "--check", "--task.mixup", 0.4, "--task.cutmix", 1).expect().output
    assert "warning: Classification.loss() mixes the samples" in output
    assert "BatchNorm couples the samples" in output
    assert "BatchNorm" not in train(run, *TINY, "--check", "--batch_norm", "frozen").expect().output


@pytest.mark.slow
def test_the_shipped_tasks_pass_with_all_that_is_random(train, train_text, hf_model, run):
    noise = ["--task.randaugment", "rand-m5-n1", "--task.erasing", 0.3, "--task.balanced_sampling"]
    train(run, *TINY, "--check", *noise, "--ema_decay", 0.9, "--dropout", 0.2).expect_clean()
    transformer = ["--task.model", "test_vit", "--task.model_args", "{drop_path_rate: 0.3}"]
    train(run, "--check", *transformer, "--task.image_size", 32).expect_clean()
    with_dropout = ["--task.model_args", "{layers: 1, width: 16, heads: 2, dropout: 0.2}"]
    train_text(run, *TINY_GPT, "--check", *with_dropout, "--parallel", "fsdp").expect_clean()
    train_text(run, "--check", "--task.model", hf_model, "--task.context_length", 16).expect_clean()
