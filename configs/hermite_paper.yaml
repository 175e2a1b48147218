# The Hermite signature paper: its 444 values and its MLP, for all 400 epochs. The split keeps groups together.
model:
  descriptor:
    class_path: torchsig.HermiteSignature
  head:
    class_path: torchsig.MLPHead
  patience: null
data:
  image_size: 320
  resize: crop
  test_fraction: 0.3
  val_fraction: 0.0
trainer:
  max_epochs: 400
