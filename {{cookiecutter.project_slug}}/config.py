"""Every setting, with its default and its help. A new field here is a new flag and YAML key.

A field can be a bool, a number, text, a Path or a Literal; a list or dict of those; or any of them
or None. The docstring below it is its help.

Imports no torch, so that `--help` and a wrong flag answer at once.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from tasks.settings import TaskSettings
from utils.settings import (
    OPTIMIZER_DEFAULTS,
    AboveZero,
    BelowOne,
    Count,
    Index,
    NonNegative,
    Positive,
    Share,
)

WeightInit = Literal[
    "default",
    "normal",
    "xavier_normal",
    "xavier_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "orthogonal",
]
Check = Literal["sums", "generators", "schedule", "state", "ranks", "data_changes"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass
class OptimizerConfig:
    """The optimizer"""

    name: str = "adamw"
    """adamw; sgd, with momentum; muon, with AdamW for embeddings, the head and vectors; or any
    name in timm.optim.list_optimizers(), such as lion or lamb, which needs an lr."""
    lr: Positive | None = None
    """The peak learning rate. null: the task's choice for this optimizer and model."""
    lr_scales: dict[str, NonNegative] = field(default_factory=dict)
    """Learning rate multipliers for parts of the model, such as '{layer4: 2, fc: 10}'. They add to
    the task's own list, which speeds up the new head of a pretrained model."""
    layer_decay: AboveZero | None = None
    """Layer-wise learning rate decay; 0.75 is usual in fine-tuning. null: off."""
    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    """Scale the learning rate by batch_size / base_batch_size, or by its square root."""
    base_batch_size: Count = 256
    """The batch size that lr was tuned for; only lr_scaling uses it."""
    weight_decay: NonNegative | None = None
    """Weight decay, never applied to biases and norm layers. null: 0.05 for AdamW and Muon, 5e-4
    for SGD, and 0 for timm's optimizers."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """Adam's beta1 and beta2. null: the optimizer's default."""
    eps: Positive | None = None
    """Adam's epsilon, which prevents a division by zero. null: the optimizer's default."""
    momentum: BelowOne | None = None
    """Momentum, for SGD, Muon and similar optimizers. null: 0.9, and 0.85 for Muon."""

    def __post_init__(self) -> None:
        for name in ("betas", "eps", "momentum"):
            if getattr(self, name) is None and self.name in OPTIMIZER_DEFAULTS:
                setattr(self, name, OPTIMIZER_DEFAULTS[self.name][name])


@dataclass
class SchedulerConfig:
    """The learning rate scheduler"""

    name: Literal["cosine", "linear", "quarter_cosine", "wsd", "constant", "plateau"] = "cosine"
    """The learning rate decay after the warmup. wsd (warmup-stable-decay) stays at the peak, then
    falls linearly. plateau falls whenever best_metric stops improving."""
    warmup_steps: Index | None = None
    """Steps of linear learning rate warmup. null: a tenth of the run, and at most 2000."""
    min_lr_ratio: Share = 0.0
    """The final learning rate, as a fraction of the peak."""
    decay_share: AboveZero = 0.2
    """For wsd: the fraction of the steps after the warmup in which the learning rate decays."""
    plateau_patience: Count = 3
    """For plateau: reduce the learning rate after this many evaluations without improvement."""
    plateau_factor: AboveZero = 0.3
    """For plateau: each reduction multiplies the learning rate by this."""


@dataclass
class ClipConfig:
    """Gradient clipping"""

    mode: Literal["norm", "value", "agc", "none"] = "norm"
    """Clip the gradient by its global norm, by value, or with adaptive gradient clipping (agc)."""
    threshold: Positive | None = None
    """The maximum gradient norm or value. null: 1.0 for norm and value, 0.02 for agc."""


@dataclass
class TrackerConfig:
    """Experiment tracking, beside TensorBoard"""

    name: str = "none"
    """none, or a file in utils/trackers/. Its failure never stops training."""
    project: str = "experiments"
    """The name of the tracker's project or experiment."""


@dataclass
class Config:
    """The run"""

    output_dir: str | None = None
    """The folder for checkpoints and logs. If it holds a run, training resumes. null: a new
    runs/run_N, or in a SLURM batch job runs/job_ID."""
    epochs: Positive | None = 10
    """Train for this many passes over the data. Of epochs and steps, the one given later counts."""
    steps: Count | None = None
    """Train for this many optimizer steps (iterations), instead of epochs."""
    check: bool = False
    """A dry run: look for everything that would stop or corrupt the training. It needs no GPU."""
    skip_checks: list[Check] = field(default_factory=list)
    """Sanity checks of the task to skip, if one stops a run that you know to be right."""
    branch_from: str | None = None
    """Start a new run at this checkpoint, with its optimizer, step, place in the data and
    settings. The parent stays as it is. A run folder stands for its best checkpoint."""
    accept_changes: bool = False
    """Use a checkpoint though today's code or data gives other results than it stored."""
    stop_at: Count | None = None
    """Save a checkpoint and exit after this step, without changing the learning rate schedule."""
    overfit: Count | None = None
    """To debug: train and validate on this many training samples, each with one fixed
    augmentation. The loss should fall to about zero. null: off."""
    seed: Index = 0
    """The random seed, for the initial weights, data shuffling, augmentation and dropout."""

    batch_size: Count = 32
    """The global (effective) batch size: samples per optimizer step, over all GPUs. If it is more
    than micro_batch_size on each GPU, gradient accumulation makes up the rest."""
    micro_batch_size: Count = 32
    """The batch size per GPU and forward pass. Lower it if you run out of memory. Unless you give
    it, a new run shrinks it to divide batch_size."""
    accumulation_steps: Count | None = None
    """Gradient accumulation steps. null: worked out from the two batch sizes. If given, it sets
    batch_size, or micro_batch_size when batch_size is given too."""
    eval_batch_size: Count | None = None
    """The batch size per process in validation and testing. null: micro_batch_size."""
    unreadable: Literal["skip", "stop"] = "skip"
    """For a corrupt sample, such as a truncated image. skip logs and counts it, trains on the
    next one in its place, and evaluates without it."""
    nonfinite: Literal["stop", "skip"] = "stop"
    """For a gradient that is NaN or infinite, which is never applied. stop saves the step before
    and names the samples. skip drops that update, and counts it."""

    eval_every: Count | None = None
    """Steps between validations. null: about an epoch, or 1000 for a stream without a length.
    The last step always evaluates."""
    eval_at_start: bool = False
    """Also evaluate at step 0, to see what pretrained or loaded weights start from."""
    save_every: Count | None = None
    """Steps between checkpoints. null: as eval_every, and at most 1000. The last step, a new
    best and a stop always save."""
    save_minutes: Positive | None = 30
    """Also save when the last checkpoint is this old. null: by steps alone."""
    log_every: Count = 10
    """Steps between log lines, which give the average loss since the one before. On a terminal
    they go to the files alone, and the progress bar shows the loss."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints to keep. The best one is kept too."""
    keep_every: Count | None = None
    """Save at each multiple of this step, and never delete those checkpoints. null: none."""
    background_save: bool = True
    """Asynchronous checkpointing: write from a copy in CPU memory, while training goes on."""
    checkpoint_format: Literal["auto", "whole", "sharded"] = "auto"
    """whole: one rank writes model.pt and trainer.pt. sharded: every rank writes its own part.
    auto: sharded under fsdp if a checkpoint takes more than 2 GB; a resume keeps its format."""
    best_metric: str | None = None
    """The validation metric for the best checkpoint and early stopping; SPLIT/metric if the task
    has several validation splits. null: the task's main one, on its first split."""
    patience: Count | None = None
    """Early stopping: stop after this many evaluations without improvement. null: never."""

    init_from: str | None = None
    """Fine-tune from the weights of a run (its best), a checkpoint, a hub folder, or a .pt, .pth
    or .safetensors file. It takes a run's EMA weights if those were evaluated. Step and optimizer
    start afresh. Ignored once the run has a checkpoint of its own."""
    init_key: str | None = None
    """Which weights to take if that file holds several, such as state_dict_ema. null: the EMA
    weights if it has any, and else those under model, state_dict or model_state_dict."""
    init_partly: bool = False
    """Let init_from load only what fits, as with strict=False. A new head never needs this."""
    weight_init: WeightInit = "default"
    """Weight initialization. default keeps the model's own. Loaded weights are not overwritten."""
    dropout: Share | None = None
    """Replaces the rate of every dropout module. null: the model's own."""
    freeze: list[str] = field(default_factory=list)
    """Layers to freeze, by dotted name, such as conv1,layer1.0."""
    unfreeze_at: Count | None = None
    """Unfreeze the layers in freeze after this many steps. null: never."""
    batch_norm: Literal["auto", "reduce", "broadcast", "sync", "frozen"] = "auto"
    """BatchNorm's running statistics: those that one process would get from all micro-batches; rank
    0's; SyncBatchNorm (GPUs only); or never updated. auto: frozen if pretrained, else reduce."""
    ema_decay: BelowOne | None = None
    """Evaluate an exponential moving average (EMA) of the weights; 0.999 is usual. null: off."""
    ema_warmup: bool = False
    """Raise the EMA decay slowly, as timm does: to 0.99 at step 1,000 and 0.999 at 31,600."""

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto: a GPU if there is one."""
    parallel: Literal["auto", "ddp", "dp", "fsdp"] = "auto"
    """Multi-GPU training. auto: DDP under a launcher, and DataParallel for plain python with
    several GPUs. fsdp shards the model and the optimizer over a launcher's processes."""
    shard_size: Count | None = None
    """For fsdp: hybrid sharding (HSDP). Shard within groups of this many processes, such as a
    node's, and replicate across the groups. null: shard over all."""
    sharded_start: bool = True
    """For fsdp: build the model on the meta device if the task can, so no process holds it all."""
    gather_precision: Literal["auto", "fp32"] = "auto"
    """For fsdp: the dtype in which weights are gathered. auto: bf16 if precision is, else fp32."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Mixed precision (AMP). auto: bf16 on GPUs that have it, fp16 on older ones, fp32 on CPU."""
    deterministic: bool = False
    """Use only deterministic algorithms. Slower; on GPUs, an exact resume needs it."""
    bitwise: bool = False
    """Bitwise reproducibility on any number of processes. It implies deterministic, and one CPU
    thread unless you give num_threads."""
    tf32: bool = True
    """Allow TensorFloat-32 on GPUs since Ampere: faster fp32 matmuls, with a 10-bit mantissa."""
    compile: bool = False
    """Run the model and the loss through torch.compile. What is compiled is kept in
    .compile_cache/ for the next start, or in TORCHINDUCTOR_CACHE_DIR if you set that."""
    compile_mode: CompileMode = "default"
    """reduce-overhead adds CUDA graphs, for small models. max-autotune also tries many kernels."""
    peak_tflops: Positive | None = None
    """One GPU's peak TFLOPS, for the model FLOPs utilization (MFU). null: that of a known GPU."""
    num_workers: Index | Literal["auto"] = "auto"
    """DataLoader workers for each training process. auto: with a CUDA GPU, one for each of the
    process's CPUs but one, and at most 32; else none."""
    num_threads: Count | Literal["auto"] = "auto"
    """torch's CPU threads in each process. auto: the process's share of the usable CPUs."""
    find_unused_parameters: bool = False
    """Let DDP accept parameters that take no part in some losses, at a cost in speed."""
    dist_url: str | None = None
    """The rendezvous (init_method), as tcp://host:port or file:///path. null: the launcher's."""
    timeout_minutes: Positive = 30
    """How long a process waits for the others before it gives up."""

    logger_rank: Index = 0
    """The rank that prints, logs and saves."""
    profile: bool = False
    """Trace five early steps of this start with torch.profiler, into the run's profile/."""
    quiet: bool = False
    """Print nothing but warnings and errors. The log files stay complete."""
    stdout_only: bool = False
    """Write no log files. metrics.jsonl and TensorBoard are written all the same."""
    derived: dict[str, Any] = field(default_factory=dict)
    """Written by a run: what it worked out. With other settings, a new run does that anew."""

    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    clip: ClipConfig = field(default_factory=ClipConfig)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)
    task: TaskSettings = field(default_factory=TaskSettings)

    # No settings, but what the engine found out: the keys that the user gave, the values before any
    # was worked out, what the run folder held, the command if it is not this process's, and whether
    # it is a trial of --check.
    given: set[str] = field(default_factory=set, init=False, repr=False)
    asked: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    saved: dict[str, object] = field(default_factory=dict, init=False, repr=False)
    command: str | None = field(default=None, init=False, repr=False)
    trial: Any = field(default=None, init=False, repr=False)


# `--help` lists these first, as far as the task has them.
EVERYDAY = (
    *("output_dir", "task.data", "task.model", "epochs", "steps", "batch_size", "micro_batch_size"),
    *("optimizer.lr", "seed", "init_from", "check"),
)

# A task has lists like the following for its own settings, in tasks/settings.py.

# A resume refuses another value for these, as the result would be neither run. A branch may take
# another seed.
FIXED_FOR_A_RUN = ("seed", "overfit", "optimizer.name", "task.name")

# evaluate.py, predict.py and export.py leave these behind with the machine that trained.
OF_THE_MACHINE = ("device", "num_workers", "num_threads", "logger_rank")

# All that those scripts take as flags, beside the task's settings and what their own code reads.
FOR_AFTER_TRAINING = (
    *("device", "precision", "deterministic", "tf32", "num_workers", "num_threads", "seed"),
    *("eval_batch_size", "micro_batch_size", "unreadable", "accept_changes"),
    *("dist_url", "timeout_minutes", "quiet"),
)

# These change no result, so compare.py averages over them.
WITHOUT_EFFECT = (
    *("device", "parallel", "num_workers", "num_threads", "timeout_minutes", "logger_rank"),
    *("log_every", "save_every", "save_minutes", "keep_checkpoints", "keep_every"),
    *("background_save", "stdout_only", "tracker.name", "tracker.project"),
    *("branch_from", "nonfinite", "peak_tflops", "skip_checks", "init_partly", "derived"),
    *("checkpoint_format", "shard_size", "sharded_start"),
)

# Nor do these shape an update, so a finished run takes other values for them too.
BESIDE_THE_UPDATES = (
    *("steps", "epochs", "patience", "best_metric", "eval_every", "eval_at_start"),
    *("eval_batch_size", "compile", "compile_mode", "deterministic", "tf32"),
    *("find_unused_parameters", "unreadable"),
)

# These belong to one start, and are left out of the run folder's config.yaml.
NOT_SAVED = (
    *("output_dir", "check", "accept_changes", "stop_at", "accumulation_steps", "dist_url"),
    *("quiet", "profile"),
)
