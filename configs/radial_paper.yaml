# The radial signature paper: `evaluate` scores its eleven classifiers and RBFHead. `fit` saves only RBFHead.
# The split keeps groups together.
model:
  descriptor:
    class_path: torchsig.RadialSignature
  head:
    class_path: torchsig.RBFHead
  compare:
    - quadratic_svm
    - cubic_svm
    - fine_gaussian_svm
    - medium_gaussian_svm
    - fine_knn
    - medium_knn
    - cosine_knn
    - cubic_knn
    - weighted_knn
    - bagged_trees
    - subspace_knn
data:
  image_size: 320
  resize: crop
  test_fraction: 0.2
