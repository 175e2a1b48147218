# The model that `fit` builds when no model is specified. It needs no pretraining and no tuning.
model:
  descriptor:
    class_path: torchsig.HybridDescriptor
  head:
    class_path: torchsig.RBFHead
