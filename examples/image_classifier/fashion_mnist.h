#pragma once

#include <spool/core/tensor.h>

#include <cstdint>
#include <string>

struct LabelledImages {
  spool::Tensor images;  ///< uint8 [N, rows, columns, 1]
  spool::Tensor labels;  ///< int64 [N]
};

/// Reads the split "train" or "t10k" from a folder of idx files, gzipped or not. They may be named
/// as in any of MNIST's relatives: train-images.idx3-ubyte,
/// emnist-letters-test-labels-idx1-ubyte.gz.
LabelledImages load_fashion_mnist(const std::string& folder, const std::string& split);

struct ImageSplits {
  LabelledImages train, test;  ///< Their images have one size.
  std::int64_t classes;        ///< More than any label, and at least 10.
};

ImageSplits load_image_splits(const std::string& folder);
