#include <spool/core/cpu/loaded_library.h>

#include <sys/mman.h>
#include <unistd.h>

namespace spool::detail::cpu {
namespace {

static_assert(sizeof(void*) == 8, "the tables are read as 64-bit ELF");

template <class T>
T* pointer_to(ElfW(Addr) address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

int ignore_destructor(void (* /*destructor*/)(void*), void* /*object*/, void* /*library*/) {
  return 0;
}

void do_nothing() {}

}  // namespace

void LoadedLibrary::find(const void* address) {
  auto visit = [&](const dl_phdr_info& library) {
    base_ = library.dlpi_addr;
    segments_ = {library.dlpi_phdr, library.dlpi_phnum};
    return segment_of(reinterpret_cast<Address>(address), PT_LOAD) != nullptr;
  };
  const auto callback = [](dl_phdr_info* library, std::size_t /*size*/, void* visitor) -> int {
    return (*static_cast<decltype(visit)*>(visitor))(*library);
  };
  if (dl_iterate_phdr(callback, &visit) == 0) segments_ = {};
}

const ElfW(Phdr) * LoadedLibrary::segment_of(Address address, ElfW(Word) type) const {
  for (const auto& segment : segments_) {
    if (segment.p_type == type && address - base_ - segment.p_vaddr < segment.p_memsz) {
      return &segment;
    }
  }
  return nullptr;
}

LoadedLibrary::Address LoadedLibrary::entry(int tag) const {
  for (const auto& segment : segments_) {
    if (segment.p_type != PT_DYNAMIC) continue;
    for (auto* it = pointer_to<ElfW(Dyn)>(base_ + segment.p_vaddr); it->d_tag != DT_NULL; ++it) {
      if (it->d_tag == tag) return it->d_un.d_val;
    }
  }
  return 0;
}

template <class T>
std::span<T> LoadedLibrary::table(int address_tag, int size_tag) const {
  const Address address = entry(address_tag);
  if (address == 0) return {};
  // The loader adds the base to some entries, and not to others.
  const bool is_absolute = segment_of(address, PT_LOAD) != nullptr;
  return {pointer_to<T>(is_absolute ? address : base_ + address), entry(size_tag) / sizeof(T)};
}

bool LoadedLibrary::write(Address* slot, Address value) const {
  const Address page_size = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<Address>(slot);
  const Address page = address & -page_size;
  // The loader protects the RELRO segment, up to the last page boundary in it.
  const bool is_protected = segment_of(page + page_size - 1, PT_GNU_RELRO) != nullptr;
  if (is_protected && mprotect(pointer_to<void>(page), page_size, PROT_READ | PROT_WRITE) != 0) {
    return false;
  }
  *slot = value;
  if (is_protected) mprotect(pointer_to<void>(page), page_size, PROT_READ);
  return true;
}

bool LoadedLibrary::redirect_to(std::string_view name, Address replacement) const {
  const auto* symbols = table<const ElfW(Sym)>(DT_SYMTAB, DT_SYMENT).data();
  const char* names = table<const char>(DT_STRTAB, DT_STRSZ).data();
  bool is_redirected = false;
  // Calls go through the first table, or through the second in code built with -fno-plt.
  const auto plt = table<const ElfW(Rela)>(DT_JMPREL, DT_PLTRELSZ);
  const auto other = table<const ElfW(Rela)>(DT_RELA, DT_RELASZ).subspan(entry(DT_RELACOUNT));
  for (const auto& relocations : {plt, other}) {
    for (const auto& relocation : relocations) {
      const auto& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (symbol.st_shndx != SHN_UNDEF || names + symbol.st_name != name) continue;
      is_redirected |= write(pointer_to<Address>(base_ + relocation.r_offset), replacement);
    }
  }
  return is_redirected;
}

void LoadedLibrary::keep_alive_at_exit() const {
  redirect("__cxa_atexit", ignore_destructor);
  skip_finalisers();
}

void LoadedLibrary::skip_finalisers() const {
  for (Address& finaliser : table<Address>(DT_FINI_ARRAY, DT_FINI_ARRAYSZ)) {
    write(&finaliser, reinterpret_cast<Address>(do_nothing));
  }
}

}  // namespace spool::detail::cpu
