# The quaternion moments paper: the moduli of Legendre moments, with an RBF network.
model:
  descriptor:
    class_path: torchsig.MomentDescriptor
  head:
    class_path: torchsig.RBFHead
data:
  image_size: 320
  resize: crop
