# What the tests lay over configs/default.yaml. Keep it small enough for a CPU: if your default
# model or data are large, name smaller ones under `task`.
steps: 4
batch_size: 12
micro_batch_size: 4  # three micro-batches, so two processes get unequal shares
eval_batch_size: 32
log_every: 1
eval_every: 4
device: cpu
precision: fp32
parallel: {{ "fsdp" if cookiecutter.parallel == "fsdp" else "auto" }}
num_threads: 1
num_workers: 0
batch_norm: auto
ema_decay: null
patience: null
tracker.name: none

optimizer:
  name: sgd  # Adam would hide a wrongly scaled gradient, and magnify rounding
  lr: 0.001

clip:
  mode: none

task:
{%- if cookiecutter.task == "language_model" %}
  model: gpt
  context_length: 32
  max_val_tokens: 4000
  sample_length: 8
{%- endif %}
