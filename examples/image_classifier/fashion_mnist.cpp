#include "fashion_mnist.h"

#include <spool/autograd/convert.h>
#include <spool/core/error.h>
#include <spool/ops/create/create.h>
#include <spool/ops/reduce/reduce.h>
#include <spool/ops/shape/shape.h>
#include <zlib.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <vector>

using namespace spool;

namespace {

namespace fs = std::filesystem;

/// A file's name in lower case, without ".gz", with one kind of separator and "t10k" for "test".
std::string plain_name(const fs::path& path) {
  std::string name = (path.extension() == ".gz" ? path.stem() : path.filename()).string();
  for (char& c : name) {
    c = c == '.' || c == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  if (const std::size_t at = name.rfind("test-"); at != std::string::npos)
    name.replace(at, 4, "t10k");
  return name;
}

/// The file in `folder` whose plain name is `name`, or else the only one that ends in that.
std::string find_idx(const std::string& folder, const std::string& name) {
  std::map<std::string, fs::path> found;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string plain = plain_name(entry.path());
    // A hidden file, such as those that macOS leaves, has a plain name that starts with a dash.
    if (!plain.ends_with(name) || plain.starts_with('-') || entry.is_directory()) continue;
    found[plain] = std::max(found[plain], entry.path());
  }
  if (found.contains(name)) return found[name];
  if (found.size() == 1) return found.begin()->second;
  if (found.empty()) {
    throw FileError("found no " + name + " in " + folder +
                    (error ? " (" + error.message() + ")" : ", gzipped or not") +
                    "; install Debian's dataset-fashion-mnist, or name a folder with --data");
  }
  throw FileError(folder + " holds several data sets, such as " +
                  found.begin()->second.filename().string() + " and " +
                  found.rbegin()->second.filename().string() + "; put one in a folder of its own");
}

/// zlib passes a file that is not compressed straight through.
std::vector<std::uint8_t> read_bytes(const std::string& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw FileError("cannot open " + path + ": " + std::strerror(errno));
  std::vector<std::uint8_t> bytes;
  std::uint8_t block[1 << 16];
  // A read after the short one would clear the error that cut it short.
  for (int count = sizeof block; count == sizeof block;) {
    count = gzread(file.get(), block, sizeof block);
    if (count > 0) bytes.insert(bytes.end(), block, block + count);
  }
  int status = Z_OK;
  const char* message = gzerror(file.get(), &status);
  if (status != Z_OK) throw FileError(message);
  return bytes;
}

/// An idx file is big-endian words, for its type and for each size, and then the elements.
Tensor read_idx(const std::string& path, std::int64_t rank) {
  const std::vector<std::uint8_t> bytes = read_bytes(path);
  std::span rest(bytes);
  const auto next_word = [&] {
    if (rest.size() < 4) throw FileError(path + " is too short to be an idx file");
    std::int64_t word = 0;
    for (const std::uint8_t byte : rest.first(4)) word = word * 256 + byte;
    rest = rest.subspan(4);
    return word;
  };
  constexpr std::int64_t uint8_code = 0x800;
  if (next_word() != uint8_code + rank) {
    throw FileError(path + " is not an idx file of bytes with rank " + std::to_string(rank));
  }
  Shape shape;
  while (shape.rank() < rank) shape.push_back(next_word());
  double elements = 1;  // Three sizes of 32 bits could overflow an integer.
  for (const std::int64_t size : shape) elements *= static_cast<double>(size);
  if (rest.empty() || elements != static_cast<double>(rest.size())) {
    throw FileError(path + " claims the shape " + to_string(shape) + ", but has " +
                    std::to_string(rest.size()) + " bytes of data");
  }
  return tensor(rest, shape);
}

}  // namespace

LabelledImages load_fashion_mnist(const std::string& folder, const std::string& split) {
  const std::string images_path = find_idx(folder, split + "-images-idx3-ubyte");
  const std::string labels_path = find_idx(folder, split + "-labels-idx1-ubyte");
  const Tensor images = read_idx(images_path, 3);
  const Tensor labels = read_idx(labels_path, 1);
  if (images.size(0) != labels.size(0)) {
    throw FileError(images_path + " has " + std::to_string(images.size(0)) + " images, but " +
                    labels_path + " has " + std::to_string(labels.size(0)) + " labels");
  }
  if (std::min(images.size(1), images.size(2)) < 4) {
    throw FileError(images_path + " has images of " + to_string(images.shape().sub(1, 3)) +
                    ", but the networks need at least 4 pixels each way");
  }
  return {unsqueeze(images, -1), astype(labels, DType::int64)};
}

ImageSplits load_image_splits(const std::string& folder) {
  const LabelledImages train = load_fashion_mnist(folder, "train");
  const LabelledImages test = load_fashion_mnist(folder, "t10k");
  const auto size = [](const LabelledImages& split) { return split.images.shape().sub(1, 3); };
  if (size(train) != size(test)) {
    throw FileError(folder + " has training images of " + to_string(size(train)) +
                    ", but test images of " + to_string(size(test)));
  }
  const auto classes = [](const LabelledImages& split) {
    return max(split.labels).item<std::int64_t>() + 1;
  };
  return {train, test, std::max<std::int64_t>({classes(train), classes(test), 10})};
}
