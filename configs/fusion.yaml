# The default descriptor concatenated with a frozen DINOv2-small.
# It requires the `backbones` extra, and downloads the weights once.
model:
  descriptor:
    class_path: torchsig.Concat
    init_args:
      descriptors:
        - class_path: torchsig.HybridDescriptor
        - class_path: torchsig.Backbone
          init_args:
            name: vit_small_patch14_dinov2
  head:
    class_path: torchsig.RBFHead
