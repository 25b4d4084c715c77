#pragma once

#include <spool/spool.h>

/// A small Inception-style network, from images of one channel to a logit for each class.
struct ImageClassifier : spool::nn::Module {
  using Tensor = spool::Tensor;
  using Layout = spool::Layout;

  explicit ImageClassifier(Layout image_layout = Layout::channels_last, std::int64_t rows = 28,
                           std::int64_t columns = 28, std::int64_t class_count = 10)
      : layout(image_layout), features(64 * (rows / 4) * (columns / 4)), classes(class_count) {}

  Layout layout;
  std::int64_t features;  ///< 64 channels of an image that has been halved twice.
  std::int64_t classes;
  spool::nn::Conv stem{1, 32, {3, 3}, {.padding = 1, .layout = layout}};
  spool::nn::BatchNorm stem_norm{32, {.layout = layout}};
  spool::nn::Conv narrow{32, 16, {1, 1}, {.layout = layout}};
  spool::nn::Conv wide{32, 32, {3, 3}, {.padding = 1, .layout = layout}};
  spool::nn::Conv pooled{32, 16, {1, 1}, {.layout = layout}};
  spool::nn::BatchNorm branch_norm{64, {.layout = layout}};
  spool::nn::Sequential head{spool::nn::Linear(features, 128), spool::relu,
                             spool::nn::Linear(128, classes)};

  void list(spool::nn::Members& members) override {
    members.child("stem", stem);
    members.child("stem_norm", stem_norm);
    members.child("narrow", narrow);
    members.child("wide", wide);
    members.child("pooled", pooled);
    members.child("branch_norm", branch_norm);
    members.child("head", head);
  }

  Tensor operator()(const Tensor& images) const {
    const spool::MaxPoolOptions halve{.kernel = 2, .layout = layout};
    const spool::MaxPoolOptions spread{.kernel = 3, .stride = 1, .padding = 1, .layout = layout};
    const int channels = layout == Layout::channels_last ? -1 : 1;

    Tensor x = max_pool(relu(stem_norm(stem(images))), halve);
    x = spool::concat({narrow(x), wide(x), pooled(max_pool(x, spread))}, channels);
    x = max_pool(relu(branch_norm(x)), halve);
    return head(flatten(x, 1));
  }
};
