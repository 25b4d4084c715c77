// The cache of what was derived from sparsity patterns, such as a transpose or a Cholesky plan.
#pragma once

#include <any>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <typeinfo>
#include <vector>

#include <spool/core/function_ref.h>
#include <spool/core/stream.h>

namespace spool::detail {

/// Lets any stream read tensors that never change, and were complete on the current stream when
/// this was made. It must be destroyed before they are.
class StreamSharing {
 public:
  explicit StreamSharing(Device device);
  StreamSharing(const StreamSharing&) = delete;
  StreamSharing& operator=(const StreamSharing&) = delete;
  ~StreamSharing();

  /// Call this before queueing work that reads the tensors.
  void admit_current_stream() const;

 private:
  Stream home_;
  std::optional<Event> complete_;
  mutable std::vector<Stream> guests_;
};

/// Names a result among those that are derived from the same sources.
struct CacheKey {
  const std::type_info* kind;
  std::int64_t parameter;
  /// How many results of this kind a source keeps.
  std::int64_t capacity;
};

/// A base for immutable objects from which others are derived. A result is kept until one of its
/// sources is destroyed, or is full of others of its kind that were used more recently. It must not
/// own a source.
class CacheOwner {
 public:
  using Sources = std::span<const CacheOwner* const>;

  CacheOwner() = default;
  CacheOwner(const CacheOwner&) = delete;
  CacheOwner& operator=(const CacheOwner&) = delete;
  ~CacheOwner();

  /// The result that is kept for these sources and this key, or else that of `make`. Two
  /// threads that ask at once may both make it, and then both get the one that was finished first.
  static std::any find_or_make(Sources sources, Device device, const CacheKey& key,
                               FunctionRef<std::any()> make);

 private:
  struct Memo;
  struct Result;

  /// The caller holds the lock. Results are destroyed only once it is released, since they may be
  /// sources themselves.
  static Memo* find(Sources sources, const CacheKey& key);
  std::shared_ptr<const Result> make_room(const CacheKey& key) const;

  mutable std::vector<std::shared_ptr<Memo>> memos_;
};

}  // namespace spool::detail
