# For images of one skin lesion. Pools its inside, border and outside separately, in the image and in a magnified view.
data:
  # Aspect ratios differ between cameras, and rulers and ink marks lie near the edges.
  resize: crop
model:
  descriptor:
    class_path: torchsig.Concat
    init_args:
      descriptors:
        - class_path: torchsig.HybridDescriptor
          init_args:
            lesion: true
        - class_path: torchsig.HybridDescriptor
          init_args:
            lesion: true
            zoom: 1.4
  head:
    class_path: torchsig.RBFHead
    init_args:
      components: 1280
