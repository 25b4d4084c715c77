// Stops a dependency from acting on the whole process, where it has no setting for that.
#pragma once

#include <link.h>

#include <cstddef>
#include <span>
#include <string_view>

namespace spool::detail::cpu {

/// A shared library in this process. Only the loader's tables for that one library are changed, so
/// the effect does not depend on link order, and other code keeps the C library's own functions.
class LoadedLibrary {
 public:
  /// The library that holds `function`. If none does, the other members do nothing.
  template <class Function>
  explicit LoadedLibrary(Function* function) {
    find(reinterpret_cast<const void*>(function));
  }

  /// Makes the library call `replacement` wherever it calls the imported function `name`, by
  /// writing to its global offset table. False if it imports no such function.
  template <class Function>
  bool redirect(std::string_view name, Function* replacement) const {
    return redirect_to(name, reinterpret_cast<Address>(replacement));
  }

  /// Keeps the library usable until the process is gone: `exit` runs neither its finalisers nor the
  /// destructors of the static objects that it makes from now on. Static destructors and other
  /// threads may still be calling it then.
  void keep_alive_at_exit() const;
  /// The same for a library in C, which has no static objects.
  void skip_finalisers() const;

 private:
  using Address = ElfW(Addr);

  void find(const void* address);
  bool redirect_to(std::string_view name, Address replacement) const;
  /// The segment of that type which holds the address, or null.
  const ElfW(Phdr) * segment_of(Address address, ElfW(Word) type) const;
  /// The value of an entry in the dynamic section, or 0.
  Address entry(int tag) const;
  /// The table whose address and size in bytes those entries give.
  template <class T>
  std::span<T> table(int address_tag, int size_tag) const;
  bool write(Address* slot, Address value) const;

  Address base_ = 0;
  std::span<const ElfW(Phdr)> segments_;
};

}  // namespace spool::detail::cpu
