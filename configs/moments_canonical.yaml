# The moments paper, corrected: each object is denoised, centered and scaled first. For objects on a plain background.
model:
  descriptor:
    class_path: torchsig.MomentDescriptor
    init_args:
      canonicalize: true
  head:
    class_path: torchsig.RBFHead
data:
  image_size: 320
  resize: crop
