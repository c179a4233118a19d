# Fashion-MNIST in a few minutes on a CPU:
#   python train.py --config configs/fashion_mnist.yaml
#   python evaluate.py runs/run_1 --split test
epochs: 4
batch_size: 64
eval_batch_size: 250
log_every: 100

optimizer:
  name: adamw
  lr: 4e-3

scheduler:
  name: linear

task:
  data: fashion_mnist
  overlap: drop  # a few test images have a copy in training
  model: compact_cnn
  crop: none  # in so few epochs, augmentation costs more than it gains
  hflip: 0
  label_smoothing: 0.1
