# Starts from the default model's fit, then trains its scales, projections, centers and head on augmented images.
model:
  descriptor:
    class_path: torchsig.HybridDescriptor
    init_args:
      learnable: true
  head:
    class_path: torchsig.RBFHead
  learning_rate: 0.00003
  # The descriptor is invariant to rotation and reflection, so only the crop and the brightness vary.
  augmentation:
    - class_path: torchvision.transforms.v2.RandomResizedCrop
      init_args:
        size: 224
        scale: [0.6, 1.0]
        ratio: [0.9, 1.1]
    - class_path: torchvision.transforms.v2.ColorJitter
      init_args:
        brightness: 0.1
data:
  image_size: 224
  batch_size: 32
trainer:
  max_epochs: 3
